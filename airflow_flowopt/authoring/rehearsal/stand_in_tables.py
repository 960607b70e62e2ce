"""A rehearsal writes no table, so a later read of one is given what the write would have left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from airflow_flowopt.engines.duckdb.quoting import identifier
from airflow_flowopt.model import operations as op
from airflow_flowopt.model.flow import FlowSpec, Hints, Options, Step
from airflow_flowopt.runtime.host import Host

if TYPE_CHECKING:
    from airflow_flowopt.engines.postgres.server import Server


def with_writes_seen(flow: FlowSpec) -> FlowSpec:
    """Only where the write surely runs, and surely goes to that table."""
    steps: list[Step] = []
    instead: dict[str, str] = {}
    for step in flow.steps:
        step, read = step.rewired(instead), step.operation
        writes = list(_writes_to(read, flow.upstream([step.name]), steps))
        if not writes or any(write.when or write.skip_if_empty for write in writes):
            steps.append(step)
            continue
        rows = [step]
        for write in writes:
            rows = _after(step, rows, write)
        steps += rows
        instead[step.name] = rows[-1].name
    return replace(flow, steps=tuple(steps)) if instead else flow


def server_of(conn_id: str, host: Host) -> "Server":
    from airflow_flowopt.engines.postgres.server import Server

    return Server(conn_id, partial(host.database, conn_id))


@contextmanager
def shared_snapshots(host: Host) -> Iterator[Callable[[str], str]]:
    """For each connection, one under which several runs read the same rows of a live database."""
    servers: dict[str, Server] = {}

    def snapshot(conn_id: str) -> str:
        return servers.setdefault(conn_id, server_of(conn_id, host)).exported_snapshot()

    try:
        yield snapshot
    finally:
        for server in servers.values():
            server.release()


def _writes_to(read: op.Operation, upstream: set[str], earlier: list[Step]) -> Iterator[Step]:
    for step in earlier if isinstance(read, op.ReadTable) else ():
        match read, step.operation:
            case op.ReadTable(conn_id, name), op.WriteTable() as write:
                if step.name in upstream and (write.conn_id, write.name) == (conn_id, name):
                    yield step


def _after(read: Step, before: list[Step], step: Step) -> list[Step]:
    """The steps for the table's rows after a write. Defaults and triggers are not imitated."""
    write = step.operation
    assert isinstance(write, op.WriteTable)
    query = replace(read, hints=Hints(), options=Options())
    if write.mode == "replace" and write.where is None:
        return [replace(query, operation=op.Query("FROM fresh", ("fresh",)), inputs=step.inputs)]
    kept = "FROM stale"
    if write.where is not None:
        kept += f" WHERE ({write.where}\n) IS NOT TRUE"
    elif write.key:
        kept += f" ANTI JOIN fresh USING ({', '.join(map(identifier, write.key))})"
    merged = op.Query(f"({kept}) UNION ALL BY NAME (FROM fresh)", ("stale", "fresh"))
    name, inputs = f"{read.name}_after_{step.name}", (before[-1].name, *step.inputs)
    return [*before, replace(query, name=name, operation=merged, inputs=inputs)]
