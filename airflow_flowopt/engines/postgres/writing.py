"""The statements of one write, in a transaction that its caller commits.

They change rows only, so grants, defaults, triggers, indexes and views stay, and no temporary table
is made, so an account needs no more than the right to change those rows.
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
from airflow_flowopt.engines.postgres.upload import as_arrays, as_text, copy_in, unnested
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.operations import WriteTable
from airflow_flowopt.model.tables import spellings

_LOCKS = 0x666C6F77
"""The first half of each of our advisory locks: `flow` in ASCII."""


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
    count, names = 0, [column.name for column in target.columns]
    if takes_copy(table) and (created or not write.key):
        count = copy_in(connection, table.sql, names, "text", as_text(rows, session))
        return Written(table, count, created)
    statement = insert(table, target.columns, unnested(target.columns))
    if write.key:
        key = [target.called(name, "key=") for name in write.key]
        statement = f"{upsert(table, target.columns, key, unnested(target.columns))} SELECT"
    with RawCursor(connection) as cursor:
        for arrays in as_arrays(rows, session):
            cursor.execute(statement, arrays)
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
    same = " AND ".join(f"old.{n} = new.{n}" for n in (identifier(column.name) for column in key))
    changes = [f"{n} = new.{n}" for n in (identifier(c.name) for c in columns if c not in key)]
    absent = f"SELECT * FROM new WHERE NOT EXISTS (SELECT FROM {table.sql} AS old WHERE {same})"
    parts = [f"new AS MATERIALIZED ({select}\n)", f"added AS ({insert(table, columns, absent)})"]
    if changes:
        update = f"UPDATE {table.sql} AS old SET {', '.join(changes)} FROM new WHERE {same}"
        parts.append(f"changed AS ({update})")
    return f"WITH {', '.join(parts)}"
