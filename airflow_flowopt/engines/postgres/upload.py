"""Streams local rows into a table, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import pyarrow as pa
from psycopg.abc import Buffer

from airflow_flowopt.engines.duckdb.session import Session
from airflow_flowopt.engines.postgres.fitting import refusals
from airflow_flowopt.engines.postgres.quoting import identifier
from airflow_flowopt.engines.postgres.server import Connection, drain
from airflow_flowopt.engines.postgres.types import (
    TEXT,
    TIMESTAMPTZ,
    PgColumn,
    unlisted,
)

_STATEMENT_BYTES = 4 << 20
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
                drain(connection)
        return cursor.rowcount


def as_text(query: str, session: Session) -> Iterator[Buffer]:
    """The server reads COPY's text format faster than CSV, and it is the slower side.

    DuckDB spells whole lines, so the buffer of an Arrow column is what goes on the wire.
    """
    fields = []
    for position, column in enumerate(session.describe(query), 1):
        text = _printed(f"#{position}", column.type)
        if column.type in (TEXT, "JSON", "BLOB") or column.type.endswith("]"):
            text = _escaped(text)
        fields.append(f"coalesce({text}, '\\N')")
    line = f"concat({', chr(9), '.join(fields)}, chr(10))"
    for batch in _batches(f"SELECT {line} FROM ({query}\n)", session):
        lines = batch[0].cast(pa.large_string())
        _, offsets, data = lines.buffers()
        ends = memoryview(offsets).cast("q")
        yield memoryview(data).cast("B")[ends[lines.offset] : ends[lines.offset + len(lines)]]


def as_arrays(query: str, session: Session) -> Iterator[list[list[str | None]]]:
    """For statements that COPY cannot stand in for: each column of some rows, as text."""
    schema = session.describe(query)
    values = (f"{_printed(f'#{n}', column.type)} AS c{n}" for n, column in enumerate(schema, 1))
    arrays: list[list[str | None]] = [[] for _ in schema]
    held = 0
    for batch in _batches(f"SELECT {', '.join(values)} FROM ({query}\n)", session):
        for array, column in zip(arrays, batch.columns, strict=True):
            array += column.to_pylist()
        if (held := held + batch.nbytes) > _STATEMENT_BYTES:
            yield arrays
            arrays, held = [[] for _ in schema], 0
    if held:
        yield arrays


def unnested(columns: Sequence[PgColumn]) -> str:
    """A SELECT of the rows in `as_arrays`, which are its parameters from `$1` on."""
    arrays = ", ".join(f"${number}::text[]" for number in range(1, len(columns) + 1))
    names = [identifier(column.name) for column in columns]
    values = (
        f"CAST({name} AS {column.type.unlimited}) AS {name}"
        for name, column in zip(names, columns, strict=True)
    )
    return f"SELECT {', '.join(values)} FROM unnest({arrays}) AS given({', '.join(names)})"


def _batches(query: str, session: Session) -> Iterator[pa.RecordBatch]:
    with refusals(), closing(session.connection.sql(query).to_arrow_reader(_BATCH_ROWS)) as reader:
        yield from reader


def _escaped(text: str) -> str:
    escaped = f"replace({text}, '\\', '\\\\')"
    for code, letter in (9, "t"), (10, "n"), (13, "r"):
        escaped = f"replace({escaped}, chr({code}), '\\{letter}')"
    return f"CASE WHEN regexp_matches({text}, '[\\\\\\t\\n\\r]') THEN {escaped} ELSE {text} END"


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
