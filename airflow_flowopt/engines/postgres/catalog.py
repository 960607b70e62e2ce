"""What the server knows of a table or a query: columns, types and statistics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from psycopg import errors, pq

from airflow_flowopt.engines.duckdb.quoting import MAX_DECIMAL_DIGITS
from airflow_flowopt.engines.postgres.quoting import identifier
from airflow_flowopt.engines.postgres.server import Connection, Server, value
from airflow_flowopt.engines.postgres.types import TEXT, PgColumn, PgType
from airflow_flowopt.model.errors import FlowError, suggest
from airflow_flowopt.model.schema import Column, Schema
from airflow_flowopt.model.tables import MissingTable, spellings

_TYPES = """
SELECT CASE WHEN base.typnamespace = 'pg_catalog'::regnamespace THEN base.typname ELSE '' END,
       format_type(own.oid, given.modifier), format_type(own.oid, -1), given.modifier,
       CASE WHEN base.oid = own.oid THEN 0 ELSE greatest(declared.attndims, 1) END
FROM unnest(%s::oid[], %s::int[], %s::oid[], %s::int[]) WITH ORDINALITY
     AS given(type, modifier, relation, number, position)
JOIN pg_catalog.pg_type own ON own.oid = given.type
JOIN pg_catalog.pg_type base
  ON base.oid = CASE WHEN own.typinput = 'array_in'::regproc THEN own.typelem ELSE own.oid END
LEFT JOIN pg_catalog.pg_attribute declared
  ON (declared.attrelid, declared.attnum) = (given.relation, given.number)
ORDER BY given.position
"""
_RELATION = """
SELECT found.oid, nspname, relname, relkind, relrowsecurity OR relhasrules
FROM pg_catalog.pg_class found JOIN pg_catalog.pg_namespace space ON space.oid = relnamespace
WHERE found.oid = to_regclass(%s)
"""
_VISIBLE = """
SELECT oid::regclass::text FROM pg_catalog.pg_class
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND has_any_column_privilege(oid, 'SELECT')
  AND relnamespace::regnamespace::text !~ '^(pg_|information_schema$)' ORDER BY 1 LIMIT 5000
"""
_DISTINCT = """
SELECT attname, n_distinct FROM pg_catalog.pg_stats
WHERE schemaname = %s AND tablename = %s AND n_distinct <> 0 ORDER BY inherited
"""


@dataclass(frozen=True)
class Relation:
    oid: int
    schema: str
    name: str
    kind: str
    """As in `pg_class.relkind`."""
    is_rewritten: bool
    """Whether rules or row security stand between a statement and its rows."""

    @property
    def sql(self) -> str:
        return f"{identifier(self.schema)}.{identifier(self.name)}"


@dataclass(frozen=True)
class Source:
    relation: str
    """What follows FROM, ahead of an alias."""
    columns: tuple[PgColumn, ...]
    rows: float
    """The planner's estimate."""
    is_query: bool = False
    """It is the author's own text, which only a read-only transaction may run."""
    distinct: Mapping[str, float] = field(default_factory=dict)

    @property
    def sql(self) -> str:
        """A SELECT of all its columns, which takes the right to read them all."""
        return f"SELECT * FROM {self.relation}{' AS query' if self.is_query else ''}"

    @property
    def schema(self) -> Schema:
        return tuple(Column(column.name, column.local) for column in self.columns)

    def select(self, names: Sequence[str]) -> str:
        return f"SELECT {', '.join(map(identifier, names))} FROM {self.relation} AS source"


def find(connection: Connection, name: str) -> Relation | None:
    for parts in spellings(name):
        if row := connection.execute(_RELATION, [".".join(map(identifier, parts))]).fetchone():
            return Relation(*row)
    return None


def describe(connection: Connection, query: str) -> tuple[PgColumn, ...]:
    """Without running it. The server refuses text that is not exactly one statement."""
    result = connection.pgconn.prepare(b"", query.encode())
    if result.status == pq.ExecStatus.COMMAND_OK:
        result = connection.pgconn.describe_prepared(b"")
    if result.status != pq.ExecStatus.COMMAND_OK:
        raise errors.error_from_result(result)
    fields = range(result.nfields)
    facts = result.ftype, result.fmod, result.ftable, result.ftablecol
    rows = connection.execute(_TYPES, [list(map(fact, fields)) for fact in facts])
    types = [PgType(*row) for row in rows]
    names = [(result.fname(index) or b"").decode() for index in fields]
    return tuple(PgColumn(name, kind, kind.local) for name, kind in zip(names, types, strict=True))


def table_source(server: Server, name: str) -> Source:
    with server.reading() as connection:
        if (table := find(connection, name)) is None:
            known = suggest(name, [row[0] for row in connection.execute(_VISIBLE)])
            raise MissingTable(f"There is no table '{name}' in '{server.conn_id}'.{known}")
        columns = describe(connection, f"SELECT * FROM {table.sql}")
        # An account may be allowed only some columns, which is enough if no other is read.
        rows = _estimate(connection, f"SELECT FROM {table.sql}")
        counts = connection.execute(_DISTINCT, [table.schema, table.name]).fetchall()
    distinct = {column: count if count > 0 else -count * rows for column, count in counts}
    return _checked(Source(table.sql, columns, rows, distinct=distinct))


def query_source(server: Server, query: str) -> Source:
    relation = f"(\n{query}\n)"
    sql = f"SELECT * FROM {relation} AS query"
    with server.reading() as connection:
        # By itself first: what is one whole statement cannot close the bracket around it.
        describe(connection, query)
        try:
            columns = describe(connection, sql)
        except (errors.SyntaxError, errors.FeatureNotSupported):
            raise FlowError("read_query() takes one SELECT, which changes nothing.") from None
        return _checked(Source(relation, columns, _estimate(connection, sql), is_query=True))


def sample_of(connection: Connection, name: str, rows: int) -> tuple[str, float] | None:
    """A query for about so many rows from all over a larger table, and their share of it."""
    if (table := find(connection, name)) is None or table.kind not in "rpm":
        return None
    share = rows / max(_estimate(connection, f"SELECT FROM {table.sql}"), 1)
    method = f"BERNOULLI ({share * 100!r}) REPEATABLE (0)"
    return (f"SELECT * FROM {table.sql} TABLESAMPLE {method}", share) if share < 1 else None


def with_fitting_types(
    connection: Connection, source: Source, is_used: Callable[[str], bool]
) -> Source:
    """Settle the columns whose declared type does not say what their values are.

    Those that are only passed along, as `is_used` tells, travel as the text that the server prints.
    For any other NUMERIC, the values show which DECIMAL holds them all.
    """
    columns = [
        replace(column, local=TEXT) if _is_open(column) and not is_used(column.name) else column
        for column in source.columns
    ]
    numbers = [c for c in columns if c.type.element is None and is_used(c.name)]
    if numbers:
        extents = ", ".join(map(_extent, numbers))
        (row,) = connection.execute(f"SELECT {extents} FROM {source.relation} AS source")
        for column, scale, whole in zip(numbers, row[::2], row[1::2], strict=True):
            if (scale or 0) + (whole or 0) <= MAX_DECIMAL_DIGITS:
                local = f"DECIMAL({MAX_DECIMAL_DIGITS},{scale or 0})"
                local += "[]" * column.type.dimensions
                columns[columns.index(column)] = replace(column, local=local)
    return replace(source, columns=tuple(columns))


def _is_open(column: PgColumn) -> bool:
    return column.type.element is None or column.type.dimensions > 0


def _extent(column: PgColumn) -> str:
    """The most digits after the point, and before it. NaN and infinities count as too many."""
    name = identifier(column.name)
    scale, size = f"scale({name})", f"abs({name})"
    if column.type.dimensions:
        scale = f"(SELECT max(scale(item)) FROM unnest({name}) AS item)"
        size = f"(SELECT max(abs(item)) FROM unnest({name}) AS item)"
    digits = f"length(ltrim(trunc(max({size}))::text, '0'))"
    return f"max({scale}), CASE WHEN max({size}) >= 1e99 THEN 99 ELSE {digits} END"


def _estimate(connection: Connection, query: str) -> float:
    return float(value(connection, f"EXPLAIN (FORMAT JSON) {query}")[0]["Plan"]["Plan Rows"])


def _checked(source: Source) -> Source:
    names = [column.name.lower() for column in source.columns]
    if not names:
        raise FlowError("It has no columns.")
    for name in (name for name in names if names.count(name) > 1):
        raise FlowError(
            f"It has two columns called '{name}' (case does not count). Tell them apart with AS, "
            "in read_query()."
        )
    return source
