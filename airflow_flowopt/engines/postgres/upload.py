"""Streams local rows into a table, in bounded memory."""

import selectors
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import pyarrow as pa
from psycopg.abc import Buffer
from pyarrow import csv

from airflow_flowopt.engines.duckdb.session import Session
from airflow_flowopt.engines.postgres.fitting import refusals
from airflow_flowopt.engines.postgres.quoting import identifier
from airflow_flowopt.engines.postgres.server import Connection
from airflow_flowopt.engines.postgres.types import (
    FLOATS,
    INTEGERS,
    TEXT,
    TIMESTAMPTZ,
    PgColumn,
    unlisted,
)

_PRINTED_BY_ARROW = (*INTEGERS.values(), *FLOATS.values(), "BOOLEAN", TEXT)
_BATCH_BYTES = 1 << 20
_STATEMENT_BYTES = 8 << 20
_BATCH_ROWS = 2048


def copy_in(
    connection: Connection, table: str, columns: Sequence[str], format: str, data: Iterable[Buffer]
) -> int:
    """Gives the rows that the server took."""
    names = ", ".join(map(identifier, columns))
    with connection.cursor() as cursor:
        with cursor.copy(f"COPY {table} ({names}) FROM STDIN (FORMAT {format})") as copy:
            for piece in data:
                copy.write(piece)
                _drain(connection)
        return cursor.rowcount


def as_csv(query: str, session: Session) -> Iterator[Buffer]:
    """Arrow quotes all text, so that only NULL is empty and no value can end the data."""
    options = csv.WriteOptions(include_header=False, batch_size=_BATCH_ROWS)
    for table in _printed_tables(query, session, _BATCH_BYTES, _PRINTED_BY_ARROW):
        csv.write_csv(table, sink := pa.BufferOutputStream(), options)
        yield memoryview(sink.getvalue()).cast("B")


def as_arrays(query: str, session: Session) -> Iterator[list[list[str | None]]]:
    """For statements that COPY cannot stand in for: each column of some rows, as text."""
    for table in _printed_tables(query, session, _STATEMENT_BYTES, (TEXT,)):
        yield [column.to_pylist() for column in table.columns]


def unnested(columns: Sequence[PgColumn]) -> str:
    """A SELECT of the rows in `as_arrays`, which are its parameters from `$1` on."""
    arrays = ", ".join(f"${number}::text[]" for number in range(1, len(columns) + 1))
    names = [identifier(column.name) for column in columns]
    values = (
        f"CAST({name} AS {column.type.unlimited}) AS {name}"
        for name, column in zip(names, columns, strict=True)
    )
    return f"SELECT {', '.join(values)} FROM unnest({arrays}) AS given({', '.join(names)})"


def _printed_tables(
    query: str, session: Session, size: int, as_they_are: Sequence[str]
) -> Iterator[pa.Table]:
    values = (
        f"#{position}" if column.type in as_they_are else _printed(f"#{position}", column.type)
        for position, column in enumerate(session.describe(query), 1)
    )
    listed = ", ".join(f"{value} AS c{position}" for position, value in enumerate(values))
    with refusals():
        result = session.connection.sql(f"SELECT {listed} FROM ({query}\n)")
        with closing(result.to_arrow_reader(_BATCH_ROWS)) as reader:
            batches, held = [], 0
            for batch in reader:
                batches.append(batch)
                if (held := held + batch.nbytes) > size:
                    yield pa.Table.from_batches(batches)
                    batches, held = [], 0
            if batches:
                yield pa.Table.from_batches(batches)


def _printed(value: str, local: str) -> str:
    """As PostgreSQL reads it, in a transaction whose time zone is UTC."""
    element, depth = unlisted(local)
    if depth:
        item = _printed("item", element + "[]" * (depth - 1))
        if depth == 1:
            item = f"""'"' || replace(replace({item}, '\\', '\\\\'), '"', '\\"') || '"'"""
        items = f"list_transform({value}, lambda item: coalesce({item}, 'NULL'))"
        joined = f"coalesce(array_to_string({items}, ','), '')"
        return f"CASE WHEN {value} IS NOT NULL THEN '{{' || {joined} || '}}' END"
    if local == "BLOB":
        return f"'\\x' || hex({value})"
    if local == TIMESTAMPTZ:  # Many times faster than by a calendar with time zones.
        plain = f"make_timestamp(epoch_us({value}))"
        value = f"CASE WHEN isfinite({value}) THEN {plain} ELSE CAST({value} AS TIMESTAMP) END"
    return f"CAST({value} AS VARCHAR)"  # PostgreSQL skips the brackets in `(BC)`.


def _drain(connection: Connection) -> None:
    """libpq would otherwise buffer without limit whatever the server is not ready for."""
    line = connection.pgconn
    if line.flush():
        with selectors.DefaultSelector() as selector:
            selector.register(line.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while line.flush():
                if selector.select()[0][1] & selectors.EVENT_READ:
                    line.consume_input()
