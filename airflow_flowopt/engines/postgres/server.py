"""Connections to one database, the transactions on them, and what their errors mean."""

import selectors
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.rows import tuple_row

from airflow_flowopt.engines.postgres.quoting import literal
from airflow_flowopt.model.errors import FlowError

Connection = psycopg.Connection[Any]

# For each transaction, as a pooler may give the next one another session.
_SETTINGS = (
    "SET LOCAL client_encoding = 'UTF8'; SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO'; "
    "SET LOCAL IntervalStyle = 'postgres'; SET LOCAL extra_float_digits = 3; "
    "SET LOCAL bytea_output = 'hex'; SET LOCAL standard_conforming_strings = on; "
    "SET LOCAL array_nulls = on"
)
# Compiling the many casts of a translated statement takes longer than it saves.
_NO_JIT, _FIRST_WITH_JIT = "; SET LOCAL jit = off", 110_000


class PostgresError(FlowError):
    def __init__(self, message: str, sqlstate: str = "") -> None:
        super().__init__(message)
        self.sqlstate = sqlstate

    @property
    def is_about_rows(self) -> bool:
        return self.sqlstate.startswith(("21", "22", "23"))


class Server:
    """What one connection id leads to. All reads see one snapshot, until `release`."""

    def __init__(
        self, conn_id: str, connect: Callable[[], Connection], snapshot: str | None = None
    ) -> None:
        """`snapshot` is one that another transaction has exported, for the reads to see."""
        self.conn_id, self._connect, self._imported = conn_id, connect, snapshot
        self._reader: Connection | None = None

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection that cannot write. A statement that fails leaves the snapshot usable."""
        with self.explained():
            connection = self._snapshot()
            connection.execute("SAVEPOINT reading")
            try:
                yield connection
            except BaseException:
                if connection.info.transaction_status == TransactionStatus.ACTIVE:
                    _abandon(connection)
                with suppress(psycopg.Error):
                    connection.execute("ROLLBACK TO reading; RELEASE reading")
                raise
            connection.execute("RELEASE reading")

    def exported_snapshot(self) -> str:
        """With which another transaction sees what the reads see."""
        with self.explained():
            return str(value(self._snapshot(), "SELECT pg_export_snapshot()"))

    def release(self) -> None:
        """An open snapshot holds back vacuum and DDL, and the next read is to see later writes."""
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    @contextmanager
    def transaction(self, snapshot: str | None = None) -> Iterator[Connection]:
        """One on a connection of its own. It is rolled back unless the caller commits it."""
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
        if snapshot:
            begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ{_seeing(snapshot)}"
        with self.explained(), closing(self._opened(begin)) as connection:
            try:
                yield connection
            finally:
                if connection.info.transaction_status == TransactionStatus.ACTIVE:
                    _abandon(connection)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
            raise PostgresError(f"PostgreSQL ('{self.conn_id}'): {_cause(error)}", state) from None

    def _snapshot(self) -> Connection:
        if self._reader is None:
            # The first query fixes the snapshot, and after it no function can lift READ ONLY.
            begin = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY"
            self._reader = self._opened(begin + _seeing(self._imported))
            self._reader.execute("SELECT")
        return self._reader

    def _opened(self, begin: str) -> Connection:
        connection = self._connect()
        try:
            connection.autocommit, connection.prepare_threshold = True, None
            connection.row_factory = tuple_row
            no_jit = _NO_JIT if connection.info.server_version >= _FIRST_WITH_JIT else ""
            connection.execute(f"{begin}; {_SETTINGS}{no_jit}".encode())
        except BaseException:
            connection.close()
            raise
        return connection


def value(connection: Connection, query: str) -> Any:
    """The first value of a query's first row, if it has one."""
    row = connection.execute(query).fetchone()
    return row[0] if row else None


def answer(connection: Connection) -> PGresult:
    """To what was sent on the raw connection. Unlike libpq's own waiting, a signal stops this."""
    line, results = connection.pgconn, list[PGresult]()
    drain(connection)
    while True:
        while line.is_busy():
            wait(connection)
        if (result := line.get_result()) is None:
            break
        results.append(result)
    if results[0].status != ExecStatus.COMMAND_OK:
        raise psycopg.errors.error_from_result(results[0])
    return results[0]


def drain(connection: Connection) -> None:
    """libpq would otherwise buffer without limit whatever the server is not ready for."""
    while connection.pgconn.flush():
        wait(connection, selectors.EVENT_READ | selectors.EVENT_WRITE)


def wait(connection: Connection, events: int = selectors.EVENT_READ) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(connection.pgconn.socket, events)
        selector.select()
    connection.pgconn.consume_input()


def _seeing(snapshot: str | None) -> str:
    return f"; SET TRANSACTION SNAPSHOT {literal(snapshot)}" if snapshot else ""


def _abandon(connection: Connection) -> None:
    """The server would notice a closed connection only when it next has something to say."""
    with suppress(psycopg.Error):
        connection.cancel_safe(timeout=5)
    connection.close()


def _cause(error: psycopg.Error) -> str:
    """Without the quotation of SQL that the author did not write."""
    found = error.diag
    if not found.message_primary:
        return str(error).strip()
    parts = found.message_primary, found.message_detail, found.message_hint, found.context
    return "\n  ".join(part.strip() for part in parts if part)
