"""Which nodes of a stage a retry may take from an earlier try, and under which key."""

from collections.abc import Mapping, Sequence

from airflow_flowopt.model import operations as op
from airflow_flowopt.model.fingerprints import digest
from airflow_flowopt.model.graph import Graph, Node
from airflow_flowopt.runtime.catalog import DataCatalog


def must_not_repeat(node: Node) -> bool:
    return node.function is not None and node.function.effect != "pure"


def checkpointed(graph: Graph, nodes: Sequence[Node]) -> set[str]:
    """What must not repeat, and the forks above it, whose other branches must see the same rows."""
    barriers = {node.name for node in nodes if must_not_repeat(node)}
    above = frozenset[str]().union(*(graph.ancestors[name] for name in barriers))
    return barriers | {
        node.name
        for node in nodes
        if node.name in above
        and len(graph.consumers[node.name]) > 1
        and not isinstance(node.operation, op.Read | op.Stored | op.Handoff)
    }


def key(
    graph: Graph,
    node: Node,
    keys: Mapping[str, str],
    catalog: DataCatalog,
    stamps: Mapping[str, str],
) -> str:
    """A hash of all that a node's rows depend on: code, parameters and sources."""
    match node.operation:
        case op.Stored():
            data: object = catalog.tables[node.step].saved.path
        case op.Read():
            data = stamps[node.step]
        case op.Write():
            data = str(catalog.location(node.operation))
        case operation:
            templates = node.function.templates if node.function else ()
            data = [*map(catalog.fill, op.sql_in(operation)), *map(catalog.text, templates)]
    if op.reads_files_by_sql(node.operation):
        data = data, [catalog.stamp_of_files_in(sql) for sql in op.sql_in(node.operation)]
    slots = node.reads, node.writes, node.error, sorted(graph.live[node.name])
    return digest(node.name, node.operation, data, [keys[name] for name in node.inputs], slots)


def still_needed(graph: Graph, nodes: Sequence[Node], done: set[str]) -> list[Node]:
    """The nodes to run or to restore: not those that only finished nodes needed."""
    needed = set()
    for node in reversed(nodes):
        is_result = node.traits.has_effect or not graph.consumers[node.name]
        if node.name in needed or is_result or isinstance(node.operation, op.Handoff):
            needed.add(node.name)
            if node.name not in done:
                needed.update(node.inputs)
    return [node for node in nodes if node.name in needed]
