"""Drops the padded rows of an outer join at once, if a later filter is sure to drop them.

Steps can then cross the join on the side that it no longer pads.
"""

from dataclasses import replace

from airflow_flowopt.model import traits
from airflow_flowopt.model.graph import Graph, Node
from airflow_flowopt.model.operations import Filter, Join, JoinKind
from airflow_flowopt.model.sql import never_null_where
from airflow_flowopt.optimizer.context import Context
from airflow_flowopt.optimizer.precedence import Link, first_in_branch

# By a join's kind, and the side whose columns turn out to be required.
_TIGHTER: dict[tuple[JoinKind, int], JoinKind] = {
    ("left", 1): "inner",
    ("right", 0): "inner",
    ("full", 0): "left",
    ("full", 1): "right",
}


def tighten_outer_joins(graph: Graph, context: Context) -> Graph:
    for name in [node.name for node in reversed(graph.nodes) if isinstance(node.operation, Join)]:
        join = tightened = graph[name]
        if join.traits.fixed or len(edges := graph.consumers[name]) != 1:
            continue
        tests = []
        for side in (0, 1):
            assert isinstance(tightened.operation, Join)
            how = _TIGHTER.get((tightened.operation.how, side))
            if how and (test := _requiring(graph, Link(*edges[0]), join.inputs[side])):
                kind = replace(traits.JOINS[how], may_raise=join.traits.may_raise)
                operation = replace(tightened.operation, how=how)
                tightened = replace(tightened, operation=operation, traits=kind)
                tests.append(test)
        if not tests:
            continue
        estimate = context.model.estimates(graph)[name]
        hints = replace(join.hints, selectivity=estimate.rows_out / estimate.rows_in)
        changed = graph.with_changed(
            replace(tightened, hints=hints, key=f"{join.key}-{tightened.traits.kind}")
        )
        if gain := context.gain(graph, changed, join.label):
            graph = changed
            reason = (
                f"runs as a {tightened.traits.kind}, since '{tests[0].label}' drops the rows that "
                f"it would pad, which saves {gain:.0%}"
            )
            context.note("merged", join.label, reason)
    return graph


def _requiring(graph: Graph, start: Link, side: str) -> Node | None:
    """A filter that drops every row in which all columns of that side are NULL."""
    for node in first_in_branch(graph, start):
        if isinstance(node.operation, Filter) and not node.operation.lenient:
            required = never_null_where(str(node.operation.condition))
            if any(n.lower() in required and s in graph.provides[side] for n, s in node.reads[0]):
                return node
    return None
