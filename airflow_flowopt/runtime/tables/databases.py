"""The databases that a task reads. Their driver is loaded only once a step names one."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from airflow_flowopt.engines.duckdb.session import Saved, Session
from airflow_flowopt.model import operations as op
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.flow import FlowSpec, Step
from airflow_flowopt.model.graph import Node
from airflow_flowopt.model.schema import Column
from airflow_flowopt.optimizer.lowering import Table
from airflow_flowopt.runtime.host import Host
from airflow_flowopt.runtime.tables.usage import is_used

if TYPE_CHECKING:
    from airflow_flowopt.engines.postgres.catalog import Source
    from airflow_flowopt.engines.postgres.server import Server


class Databases:
    def __init__(
        self, flow: FlowSpec, host: Host, text: Callable[[str], str], value: Callable[[str], object]
    ) -> None:
        self.sources: dict[str, Source] = {}
        """By step, as they were last described."""
        self.flow, self._host, self._text, self._value = flow, host, text, value
        self._servers: dict[str, Server] = {}
        self._current: set[str] = set()
        self._pinned: set[str] = set()
        self.snapshot: Callable[[str], str | None] = lambda conn_id: None
        """Gives one that the reads of a connection are to see, in place of the latest rows."""

    def server(self, conn_id: str) -> Server:
        from airflow_flowopt.engines.postgres.server import Server

        if (conn_id := self._text(conn_id)) not in self._servers:
            connect = partial(self._host.database, conn_id)
            self._servers[conn_id] = Server(conn_id, connect, self.snapshot(conn_id))
        return self._servers[conn_id]

    def source(self, step: Step) -> Source:
        if step.name not in self._current | self._pinned:
            try:
                self.sources[step.name] = self._described(step)
            except FlowError as error:
                # A query may have been rendered from a secret.
                error.args = (self._host.redact(str(error)),)
                raise
            self._current.add(step.name)
        return self.sources[step.name]

    def pin(self, step: str, source: Source) -> None:
        """As an earlier task described it, so that this one need not reach its database."""
        self.sources[step] = source
        self._pinned.add(step)

    def table(self, step: Step) -> Table:
        source = self.source(step)
        return Table(source.schema, source.rows, ordered=False, distinct=source.distinct)

    def fetch(self, node: Node, wanted: Collection[str], session: Session) -> Saved:
        """The rows of a read, with only these slots."""
        from airflow_flowopt.engines.postgres.download import download

        assert isinstance(node.operation, op.ReadTable)
        source = self.sources[node.step]
        types = {column.name: column.local for column in source.columns}
        live = [(name, slot) for name, slot in node.writes if slot in wanted]
        select = source.select([name for name, _ in live])
        schema = tuple(Column(slot, types[name]) for name, slot in live)
        return download(self.server(node.operation.conn_id), select, schema, session)

    def version(self, step: str) -> object:
        """What a retry takes for the same read.

        A table has no stamp, and may change at any moment. What a try has finished with its rows
        therefore stands until the task is cleared, and never for another run.
        """
        source = self.sources[step]
        return source.relation, [(column.name, column.type.sql) for column in source.columns]

    def release(self) -> None:
        """Later reads see what has been written since."""
        self._current.clear()
        for server in self._servers.values():
            server.release()

    def _described(self, step: Step) -> Source:
        from airflow_flowopt.engines.postgres import catalog, quoting

        read = step.operation
        assert isinstance(read, op.ReadTable)
        server = self.server(read.conn_id)
        if read.query:
            query = quoting.filled(read.query, self._text, self._value)
            source = catalog.query_source(server, query)
        else:
            source = catalog.table_source(server, self._text(read.name))
        with server.reading() as connection:
            uses = partial(is_used, self.flow, step.name)
            return catalog.with_fitting_types(connection, source, uses)
