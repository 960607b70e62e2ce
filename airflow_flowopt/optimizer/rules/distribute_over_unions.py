"""Copies the steps after a union into its branches, where they can go ahead of costly ones."""

from dataclasses import replace

from airflow_flowopt.model.graph import Columns, Graph, Node, with_input
from airflow_flowopt.optimizer.context import Context
from airflow_flowopt.optimizer.precedence import Chain, Link, chain_after
from airflow_flowopt.optimizer.upstream import follows_costly


def distribute_over_unions(graph: Graph, context: Context) -> Graph:
    # Last first, so that what enters a branch can go on through a union inside it.
    for name in [node.name for node in reversed(graph.nodes) if node.traits.kind == "union"]:
        if not follows_costly(graph, name):
            continue
        prefix = _copyable(graph, graph[name])
        while prefix and not prefix[-1].node.traits.drops_rows:
            prefix = prefix[:-1]
        if not prefix:
            continue
        changed = graph
        for link in prefix:
            changed = _distributed(changed, changed[name], changed[link.node.name], link.side)
        if gain := context.gain(graph, changed, graph[name].label):
            graph = changed
            for link in prefix:
                reason = f"runs in each branch of '{graph[name].label}', which saves {gain:.0%}"
                context.note("split", link.node.label, reason)
    return graph


def _copyable(graph: Graph, union: Node) -> Chain:
    chain = chain_after(graph, union.name)
    # The union casts a column to a common type, in which a step may give another answer.
    differing = {
        slot
        for name, slot in union.writes
        for columns in union.reads
        if (own := _slot_named(columns, name)) is None
        or graph.types.get(own) == ""
        or graph.types.get(own) != graph.types.get(slot, graph.types.get(own))
    }
    for index, link in enumerate(chain):
        if not link.is_row_wise or link.node.traits.external or differing.intersection(link.reads):
            # The parts of one condition guard each other, so they stay together.
            return tuple(part for part in chain[:index] if part.node.label != link.node.label)
    return chain


def _distributed(graph: Graph, union: Node, node: Node, side: int) -> Graph:
    gives = sorted(Link(node, side).gives(graph) & graph.live[node.name])
    copies, reads, types = [], [], dict(graph.types)
    for branch, (source, columns) in enumerate(zip(union.inputs, union.reads, strict=True), 1):
        suffix = f"/{union.name}.{branch}"
        own = {slot: slot + suffix for slot in node.written_slots}
        types.update({new: types[old] for old, new in own.items() if old in types})
        mapping = own | {slot: _slot_named(columns, name) or slot for name, slot in union.writes}
        copies.append(with_input(node.renamed(node.name + suffix, mapping), side, source))
        reads.append(columns + tuple((slot, own.get(slot, slot)) for slot in gives))
    widened = replace(
        union,
        inputs=tuple(copy.name for copy in copies),
        reads=tuple(reads),
        writes=union.writes + tuple((slot, slot) for slot in gives),
    )
    without = replace(graph, types=types).with_changed(
        replace(node, inputs=(union.name,), reads=((),))
    )
    return without.without([node.name]).with_changed(*copies, widened)


def _slot_named(columns: Columns, name: str) -> str | None:
    return next((slot for column, slot in columns if column.lower() == name.lower()), None)
