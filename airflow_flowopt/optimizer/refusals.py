"""Says why a step that drops rows does not run ahead of a costly one."""

from collections.abc import Iterator

from airflow_flowopt.model.graph import Graph, Node
from airflow_flowopt.model.plan import Decision
from airflow_flowopt.optimizer.lowering import SPLIT_QUERIES
from airflow_flowopt.optimizer.precedence import Link, obstacle
from airflow_flowopt.optimizer.upstream import follows_costly

_STEPS_LOOKED_BACK = 50


def refusals(graph: Graph, rule: str) -> Iterator[Decision]:
    for node in graph:
        if node.traits.fixed and node.function and node.traits.passes_columns:
            yield Decision(rule, "refused", node.label, f"it {node.traits.fixed}")
        if node.traits.kind == "query" and follows_costly(graph, node.name):
            yield Decision(SPLIT_QUERIES, "refused", node.label, f"it {node.traits.fixed}")
        if not {"filter", "join", "limit"}.isdisjoint(node.traits.kinds):
            for side in range(len(node.inputs)):
                if reason := _held_back(graph, Link(node, side)):
                    yield Decision(rule, "refused", node.label, reason)


def _held_back(graph: Graph, link: Link) -> str | None:
    """Walks up to the nearest costly step, and keeps the first obstacle on the way."""
    reason = None
    earlier: Node = graph[link.node.inputs[link.side]]
    for _ in range(_STEPS_LOOKED_BACK):
        if not earlier.inputs:
            return None
        forks = len(graph.consumers[earlier.name]) > 1
        if earlier.label != link.node.label:
            reason = reason or obstacle(graph, link, Link(earlier))
            if forks:
                reason = reason or f"other steps also take the rows of '{earlier.label}'"
            if earlier.is_costly:
                return f"stays behind '{earlier.label}': {reason or 'moving it gains nothing'}"
        elif earlier.function:
            link = Link(earlier)  # A filter by function can go no further than its call.
        earlier = graph[earlier.inputs[0]]
    return None
