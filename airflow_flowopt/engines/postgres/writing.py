"""The statements of one write, in a transaction that its caller commits.

They change rows only, so grants, defaults, triggers, indexes and views stay, and no temporary table
is needed, so an account needs no more than the right to change those rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from zlib import crc32

from psycopg import RawCursor, errors

from airflow_flowopt.engines.duckdb.session import Session
from airflow_flowopt.engines.postgres.catalog import Relation, find
from airflow_flowopt.engines.postgres.deleting import delete
from airflow_flowopt.engines.postgres.quoting import identifier
from airflow_flowopt.engines.postgres.server import Connection
from airflow_flowopt.engines.postgres.targets import Target, fitted_rows, target_of
from airflow_flowopt.engines.postgres.types import PgColumn
from airflow_flowopt.engines.postgres.upload import as_arrays, copy_rows, unnested
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.operations import WriteTable
from airflow_flowopt.model.tables import spellings

_LOCKS = 0x666C6F77
"""The first half of each of our advisory locks: `flow` in ASCII."""
_IS_LOOSE = """
SELECT FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_collation rules ON rules.oid = attcollation
WHERE attrelid = %s AND attname = ANY(%s) AND to_jsonb(rules) ->> 'collisdeterministic' = 'false'
"""


@dataclass(frozen=True)
class Written:
    table: Relation
    rows: int
    created: bool


def write_rows(
    connection: Connection, write: WriteTable, rows: str, target: Target, session: Session
) -> Written:
    """`rows` is a local query that `fitted_rows` has made for the target."""
    table, created = claimed_table(connection, write, target)
    schema = session.describe(rows)
    if (now := target_of(connection, table.sql, schema, dict)).columns != target.columns:
        rows, target = fitted_rows(rows, schema, now), now
    if write.mode == "replace":
        delete(connection, table, target.columns, write.where, session)
    if takes_copy(table) and (created or not write.key):
        count = copy_rows(connection, table.sql, target.columns, rows, session)
        return Written(table, count, created)
    count, statement = 0, insert(table, target.columns, unnested(target.columns))
    if write.key:
        key = [target.called(name, "key=") for name in write.key]
        repeats = _repeats(table, key) if _has_own_equality(connection, table, key) else "false"
        clause = upsert(table, target.columns, key, unnested(target.columns))
        statement = f"{clause} SELECT {repeats}"
    with RawCursor(connection) as cursor:
        for arrays in as_arrays(rows, session):
            cursor.execute(statement, arrays)
            if write.key and cursor.fetchone() == (True,):
                raise FlowError(
                    f"The rows have keys ({', '.join(write.key)}) that are spelt differently, but "
                    "are duplicates to the table. Say which to keep, with distinct(on=, order_by=)."
                )
            count += len(arrays[0])
    return Written(table, count, created)


def claimed_table(
    connection: Connection, write: WriteTable, target: Target
) -> tuple[Relation, bool]:
    """The table, once other runs that write it have finished, and whether it had to be created.

    Two replaces side by side would each miss the other's rows, and so leave both.
    """
    parts = spellings(write.name)[0]
    if write.mode != "append" or target.table is None:
        lock(connection, parts[-1])
    if table := find(connection, write.name):
        return table, False
    name = ".".join(map(identifier, parts))
    columns = [f"{identifier(column.name)} {column.type.sql}" for column in target.columns]
    if write.key:
        key = (identifier(target.called(name, "key=").name) for name in write.key)
        columns.append(f"PRIMARY KEY ({', '.join(key)})")
    try:
        connection.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
    except errors.InsufficientPrivilege:
        raise FlowError(
            f"There is no table '{write.name}', and the account of '{write.conn_id}' may not "
            f"create it. Its owner can:\n  CREATE TABLE {name} ({', '.join(columns)})"
        ) from None
    table = find(connection, name)
    assert table
    return table, True


def lock(connection: Connection, name: str) -> None:
    """Until the transaction ends. It holds up neither readers nor other programs."""
    number = crc32(name.lower().encode()) >> 1
    connection.execute(f"SELECT pg_advisory_xact_lock({_LOCKS}, {number})")


def takes_copy(table: Relation) -> bool:
    return table.kind in "rp" and not table.is_rewritten


def insert(table: Relation, columns: Sequence[PgColumn], select: str) -> str:
    """As COPY does, it fills an identity column with the values given."""
    names = ", ".join(identifier(column.name) for column in columns)
    return f"INSERT INTO {table.sql} ({names}) OVERRIDING SYSTEM VALUE {select}"


def upsert(
    table: Relation, columns: Sequence[PgColumn], key: Sequence[PgColumn], select: str
) -> str:
    """A WITH clause, whose table `new` has the rows.

    ON CONFLICT would need a unique index, and a value for each NOT NULL column of an old row.
    """
    same = _same(key)
    changes = [f"{n} = new.{n}" for n in (identifier(c.name) for c in columns if c not in key)]
    absent = f"SELECT * FROM new WHERE NOT EXISTS (SELECT FROM {table.sql} AS old WHERE {same})"
    parts = [f"new AS MATERIALIZED ({select}\n)", f"added AS ({insert(table, columns, absent)})"]
    if changes:
        update = f"UPDATE {table.sql} AS old SET {', '.join(changes)} FROM new WHERE {same}"
        parts.append(f"changed AS ({update})")
    return f"WITH {', '.join(parts)}"


def distinct_keys(table: Relation, key: Sequence[PgColumn], rows: str) -> str:
    """The empty branch lends them the table's collations."""
    listed = ", ".join(identifier(column.name) for column in key)
    return f"SELECT {listed} FROM {table.sql} WHERE false UNION SELECT {listed} FROM {rows}"


def _same(key: Sequence[PgColumn]) -> str:
    return " AND ".join(f"old.{n} = new.{n}" for n in (identifier(column.name) for column in key))


def _has_own_equality(connection: Connection, table: Relation, key: Sequence[PgColumn]) -> bool:
    """Whether the server may take keys for equal that DuckDB told apart, as `1.0` and `1.00`."""
    if not all(column.is_native for column in key):
        return True
    return bool(connection.execute(_IS_LOOSE, [table.oid, [c.name for c in key]]).rowcount)


def _repeats(table: Relation, key: Sequence[PgColumn]) -> str:
    """Whether a key of `new` is there twice, or was written by an earlier part of the rows."""
    keys = distinct_keys(table, key, "new")
    twice = f"(SELECT count(*) FROM new) > (SELECT count(*) FROM ({keys}) AS keys)"
    if table.kind not in "rp":
        return twice
    is_ours = "old.xmin::text = (txid_current() & 4294967295)::text"
    return (
        f"{twice} OR EXISTS (SELECT FROM {table.sql} AS old, new WHERE {_same(key)} AND {is_ours})"
    )
