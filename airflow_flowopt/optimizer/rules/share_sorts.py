"""Sorts once ahead of a fork, in place of the same sort in several of its branches."""

from dataclasses import replace

from airflow_flowopt.model.graph import Graph, Node
from airflow_flowopt.model.operations import Sort
from airflow_flowopt.model.sql import is_plain_key
from airflow_flowopt.optimizer.context import Context
from airflow_flowopt.optimizer.precedence import Link, branch_chain


def share_sorts(graph: Graph, context: Context) -> Graph:
    for fork in list(filter(graph.forks_within_stage, graph.by_name)):
        if fork not in graph.by_name:
            continue
        found = {edge: _first_sort(graph, fork, Link(*edge)) for edge in graph.consumers[fork]}
        sorts = [sort for sort in found.values() if sort]
        if len(sorts) < 2 or len({(sort.operation, sort.reads) for sort in sorts}) > 1:
            continue
        if any(_shows_order(graph, node) for (node, _), sort in found.items() if not sort):
            continue
        shared = replace(sorts[0], inputs=(fork,), step=graph[fork].step)
        changed = graph.without(sort.name for sort in sorts).with_inserted(shared)
        if gain := context.gain(graph, changed, shared.label):
            graph = changed
            for sort in sorts[1:]:
                reason = (
                    f"'{shared.label}' sorts for both, ahead of the fork, which saves {gain:.0%}"
                )
                context.note("merged", sort.label, reason)
    return graph


def _first_sort(graph: Graph, fork: str, start: Link) -> Node | None:
    """A sort by the fork's own columns, before which the branch only works row by row."""
    chain, to_fork = branch_chain(graph, start)
    for link in chain:
        node = link.node.renamed(link.node.name, to_fork)
        if isinstance(node.operation, Sort):
            # Any other key could raise on a row that the branch drops first.
            is_plain = all(map(is_plain_key, node.operation.keys))
            return node if is_plain and node.read_slots <= graph.provides[fork] else None
        if not link.is_row_wise or not node.traits.keeps_order:
            break
    return None


def _shows_order(graph: Graph, node: Node) -> bool:
    """Whether this branch could tell that its rows came in another order."""
    while not node.traits.sees_order:
        if not node.traits.keeps_order or not graph.consumers[node.name]:
            return False
        if len(graph.consumers[node.name]) > 1:
            break
        node = graph.consumers[node.name][0][0]
    return True
