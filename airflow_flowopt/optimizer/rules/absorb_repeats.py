"""Removes a step that only repeats what its rows have been through already."""

from dataclasses import replace

from airflow_flowopt.model import operations as op
from airflow_flowopt.model import traits
from airflow_flowopt.model.flow import Hints
from airflow_flowopt.model.graph import Graph, Node
from airflow_flowopt.optimizer.context import Context
from airflow_flowopt.optimizer.upstream import keeps_type, maps_behind, within_stage_above


def absorb_repeats(graph: Graph, context: Context) -> Graph:
    firsts: dict[object, str] = {}
    for name in list(graph.by_name):
        node = graph[name]
        if len(node.inputs) != 1 or node.traits.fixed or node.error or not node.traits.repeatable:
            continue
        if firsts.setdefault(_work(node), name) == name:
            continue
        above = within_stage_above(graph, node)
        if same := next((other for other in above if _repeats(graph, node, other, above)), None):
            graph = (
                graph.with_changed(_copy_of(node, same.writes[0][1]))
                if node.writes
                else graph.without([name])
            )
        elif same := _settled_by(graph, node, above):
            graph = graph.with_changed(_copy_of(node, node.reads[0][0][1]))
        if same:
            context.note("removed", node.label, f"it would only repeat '{same.label}'")
    return graph


def _work(node: Node) -> object:
    if isinstance(node.operation, op.Derive):
        return (
            "derive",
            node.operation.assignments[0].value,
            node.operation.assignments[0].column is None,
        )
    return node.operation


def _repeats(graph: Graph, node: Node, other: Node, above: list[Node]) -> bool:
    if _work(node) != _work(other) or node.reads != other.reads or other.error:
        return False
    if other.traits.fixed:
        return False  # It may read more than the plan knows of.
    if node.writes:
        return bool(node.traits.row_wise) and node.traits.keeps_count and len(node.writes) == 1
    # What goes by groups has to be done again once a row may have been repeated.
    between = graph.ancestors[node.name] - graph.ancestors[other.name]
    repeated = any(graph[name].traits.adds_rows for name in between)
    return node.traits.absorbs_repeat and (
        bool(node.traits.row_wise) or (node.traits.per_key and not repeated)
    )


def _settled_by(graph: Graph, node: Node, above: list[Node]) -> Node | None:
    """The step whose value this one gets again, perhaps through steps that commute with it."""
    if not (node.traits.absorbs_repeat and node.maps_one_column and keeps_type(graph, node)):
        return None
    for writer in maps_behind(node, above):
        if writer.function and node.function and writer.function.key == node.function.key:
            return writer
        if not node.traits.commutes_with(writer.traits):
            break
    return None


def _copy_of(node: Node, slot: str) -> Node:
    copy = op.Derive((op.Assignment(node.writes[0][0], "same"),))
    kind = traits.MAP.refine("copy", may_raise=False)
    return replace(node, operation=copy, traits=kind, reads=((("same", slot),),), hints=Hints())
