"""Removes the pure steps, columns and sorts that no output shows."""

from dataclasses import replace

from airflow_flowopt.model import operations as op
from airflow_flowopt.model.graph import Graph, Node, slots
from airflow_flowopt.model.sql import facts
from airflow_flowopt.optimizer.context import Context


def remove_unused(graph: Graph, context: Context) -> Graph:
    pruned = without_unused(graph)
    for node in graph:
        kept = pruned.by_name.get(node.name)
        if kept is None and node.traits.sets_order and node.inputs:
            context.note("removed", node.label, "no output shows the order that it gives")
        elif kept is None and not pruned.work_of(node.label):
            context.note("removed", node.label, "what it gives reaches no output")
        elif (
            kept
            and isinstance(node.operation, op.Read | op.ReadTable | op.Aggregate)
            and kept != node
        ):
            unused = (repr(name) for name, slot in node.writes if slot not in kept.written_slots)
            if names := ", ".join(unused):
                context.note("narrowed", node.label, f"leaves out {names}, which no output needs")
    return pruned


def without_unused(graph: Graph) -> Graph:
    wanted: dict[str, frozenset[str]] = {}
    order_shows: set[str] = set()
    kept, bypassed = [], set()
    for node in reversed(graph.nodes):
        if node.name not in wanted and not node.traits.has_effect:
            continue
        live = wanted.get(node.name, frozenset())
        if _changes_nothing(node, live, node.name in order_shows):
            bypassed.add(node.name)
            node = replace(node, reads=((),))
        else:
            node = _narrowed(node, live)
        kept.append(node)
        for side, name in enumerate(node.inputs):
            wanted[name] = wanted.get(name, frozenset()) | graph.taken(node, side, live)
        sees_order = node.traits.sees_order and node.name not in bypassed
        if sees_order or (node.traits.keeps_order and node.name in order_shows):
            order_shows.update(node.inputs)
    return replace(graph, nodes=tuple(reversed(kept))).without(bypassed)


def _changes_nothing(node: Node, live: frozenset[str], order_shows: bool) -> bool:
    traits = node.traits
    if traits.has_effect or not traits.keeps_count or not traits.passes_columns:
        return False
    if traits.sets_order:
        return not order_shows
    return bool(node.writes) and live.isdisjoint(node.written_slots)


def _narrowed(node: Node, live: frozenset[str]) -> Node:
    writes = tuple(pair for pair in node.writes if pair[1] in live)
    match node.operation:
        case op.Read() | op.ReadTable() | op.Stored():
            return replace(node, writes=writes)
        case op.Relabel() | op.Union():
            names = {name.lower() for name, _ in writes}
            reads = (tuple(c for c in columns if c[0].lower() in names) for columns in node.reads)
            return replace(node, reads=tuple(reads), writes=writes)
        case op.Handoff(columns) if columns is not None and not node.traits.has_effect:
            return replace(node, reads=(tuple(c for c in node.reads[0] if c[1] in live),))
        case op.Aggregate() if not node.traits.fixed:
            return _without_unused_measures(node, node.operation, live)
    return node


def _without_unused_measures(node: Node, aggregate: op.Aggregate, live: frozenset[str]) -> Node:
    mentions: set[str] = set()
    names = set()
    # A measure may use those before it.
    for (name, sql), slot in reversed(
        list(zip(aggregate.measures, slots(node.writes), strict=True))
    ):
        if slot in live or name.lower() in mentions:
            names.add(name)
            mentions.update(facts(sql).mentions)
    if not names and not aggregate.by:
        return node
    return replace(
        node,
        operation=replace(
            aggregate, measures=tuple(m for m in aggregate.measures if m[0] in names)
        ),
        reads=(tuple(c for c in node.reads[0] if c[1] in node.keys or c[0].lower() in mentions),),
        writes=tuple(pair for pair in node.writes if pair[0] in names),
    )
