"""Lets a test look at a value from before the steps that, by their kinds, do not affect it."""

from dataclasses import replace

from airflow_flowopt.model.graph import Graph, Node, slots
from airflow_flowopt.optimizer.context import Context
from airflow_flowopt.optimizer.precedence import Link, obstacle
from airflow_flowopt.optimizer.upstream import keeps_type, maps_behind, within_stage_above


def commute_tests(graph: Graph, context: Context) -> Graph:
    for name in [node.name for node in graph if _is_test(graph, node)]:
        test = graph[name]
        for writer in maps_behind(test, within_stage_above(graph, test)):
            moved = replace(test, reads=(((test.reads[0][0][0], slots(writer.reads[0])[0]),),))
            is_named = not set(test.traits.commutes).isdisjoint(writer.traits.kinds)
            # What pins a test behind a step also keeps that step's input from it.
            is_pinned = obstacle(graph, Link(moved), Link(writer))
            if not is_named or is_pinned or not keeps_type(graph, writer):
                break
            graph = graph.with_changed(test := moved)
            reason = f"tests the input of '{writer.label}', with which its kind commutes"
            context.note("moved", test.label, reason)
    return graph


def _is_test(graph: Graph, node: Node) -> bool:
    if not node.traits.commutes or not node.maps_one_column:
        return False
    # Between maps of booleans, to commute means to give one value in either order.
    taken, given = (graph.types.get(slots(each)[0]) for each in (node.reads[0], node.writes))
    return given == "BOOLEAN" and taken != "BOOLEAN"
