"""The rows that a replace removes. Its condition means what it means to DuckDB, as all SQL does."""

from collections.abc import Sequence

from psycopg import DataError, RawCursor

from airflow_flowopt.engines.duckdb.session import Saved, Session
from airflow_flowopt.engines.postgres.catalog import Relation, Source
from airflow_flowopt.engines.postgres.fields import condition_on
from airflow_flowopt.engines.postgres.numerics import measured
from airflow_flowopt.engines.postgres.quoting import identifier
from airflow_flowopt.engines.postgres.server import Connection, PostgresError
from airflow_flowopt.engines.postgres.types import TEXT, PgColumn
from airflow_flowopt.engines.postgres.upload import as_arrays
from airflow_flowopt.engines.protocol import Declined
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.schema import Column
from airflow_flowopt.model.sql import facts

# A statement may reach partitions, heirs and the tables behind a view.
_BELOW = """
WITH RECURSIVE below(oid) AS (
  SELECT %(table)s::oid
  UNION
  SELECT next.oid FROM below, LATERAL (
    SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent = below.oid
    UNION ALL
    SELECT refobjid FROM pg_catalog.pg_rewrite rule JOIN pg_catalog.pg_depend ON objid = rule.oid
    WHERE ev_class = below.oid AND classid = 'pg_rewrite'::regclass
      AND refclassid = 'pg_class'::regclass
  ) AS next(oid)
)"""
_CASCADING = f"""{_BELOW}, reached AS (
  SELECT oid FROM below JOIN pg_catalog.pg_locks ON relation = oid
  WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'
)
SELECT conrelid::regclass::text FROM pg_catalog.pg_constraint
WHERE contype = 'f' AND confdeltype IN ('c', 'n', 'd') AND confrelid IN (TABLE reached)
  AND (conrelid NOT IN (TABLE reached) OR %(is_partial)s) LIMIT 1
"""
# On DELETE, or once for each INSERT statement.
_TIMED_TRIGGERS = f"""{_BELOW}
SELECT FROM pg_catalog.pg_trigger WHERE tgrelid IN (TABLE below) AND NOT tgisinternal
  AND tgenabled <> 'D' AND (tgtype & 8 = 8 OR tgtype & 5 = 4)
"""
_PLACE = Column("#table", TEXT), Column("#row", TEXT)


def delete(
    connection: Connection,
    table: Relation,
    columns: Sequence[PgColumn],
    condition: str | None,
    session: Session,
) -> None:
    """Never TRUNCATE, which locks readers out, skips triggers and shows old snapshots no rows."""
    if condition is None:
        deleted = connection.execute(f"DELETE FROM {table.sql}").rowcount
    else:
        source = tested(connection, table, columns, condition)
        connection.execute("SAVEPOINT deleting")
        try:
            where = condition_on(session, condition, source.columns)
            deleted = connection.execute(f"DELETE FROM {table.sql} WHERE {where}").rowcount
        except (Declined, DataError):
            connection.execute("ROLLBACK TO deleting")
            deleted = _delete_one_by_one(connection, table, source, condition, session)
        connection.execute("RELEASE deleting")
    if deleted:
        refuse_cascades(connection, table, is_partial=condition is not None)


def refuse_cascades(connection: Connection, table: Relation, *, is_partial: bool) -> None:
    # A view may show only some of its table's rows.
    asked = {"table": table.oid, "is_partial": is_partial or table.kind == "v"}
    for (other,) in connection.execute(_CASCADING, asked):
        raise FlowError(
            f"Replacing its rows would also delete or change those of '{other}' that refer to "
            'them, by ON DELETE. Use mode="upsert".'
        )


def needs_own_statement(connection: Connection, table: Relation) -> bool:
    """Whether a trigger could tell a DELETE and an INSERT from one statement that does both."""
    return bool(connection.execute(_TIMED_TRIGGERS, {"table": table.oid}).rowcount)


def tested(
    connection: Connection, table: Relation, columns: Sequence[PgColumn], condition: str
) -> Source:
    """The columns that a condition may read."""
    found = facts(condition)
    read = tuple(c for c in columns if found.reads_all or c.name.lower() in found.mentions)
    return measured(connection, Source(table.sql, read, 0), [c for c in read if not c.type.element])


def _delete_one_by_one(
    connection: Connection, table: Relation, source: Source, condition: str, session: Session
) -> int:
    """DuckDB tests each row, and the server deletes those that pass by their places."""
    from airflow_flowopt.engines.postgres.download import copy_out  # It loads Arrow.

    if table.kind not in "rp":
        raise FlowError("For a view, where= must be simple enough to run in PostgreSQL.")
    names = "".join(f", {identifier(column.name)}" for column in source.columns)
    path, schema = session.new_path(), (*_PLACE, *source.schema)
    select = f"SELECT tableoid, ctid{names} FROM {table.sql}"
    rows = Saved(path, schema, copy_out(connection, select, schema, session, path, "none"))
    places = f'SELECT "#table", "#row" FROM ({rows.sql}) WHERE ({condition}\n)'
    statement = (
        f"DELETE FROM {table.sql} WHERE ctid = ANY($2::text[]::tid[]) "
        "AND (tableoid, ctid) IN (SELECT * FROM unnest($1::text[]::oid[], $2::text[]::tid[]))"
    )
    deleted = 0
    with RawCursor(connection) as cursor:
        for arrays in as_arrays(places, session):
            if cursor.execute(statement, arrays).rowcount != len(arrays[0]):
                raise PostgresError("Rows to be replaced were changed meanwhile.", "40001")
            deleted += cursor.rowcount
    return deleted
