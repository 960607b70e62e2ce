"""Lets a test look at a value from before the steps that, by their kinds, do not affect it."""

from dataclasses import replace

from airflow_flowopt.model.graph import Graph
from airflow_flowopt.optimizer.context import Context
from airflow_flowopt.optimizer.precedence import row_by_row_above


def commute_tests(graph: Graph, context: Context) -> Graph:
    for name in [node.name for node in graph if node.traits.commutes and node.maps_one_column]:
        test = graph[name]
        if graph.types.get(test.writes[0][1]) != "BOOLEAN":
            continue
        # Nearest first, so that one pass goes through a whole run of such steps.
        for above in row_by_row_above(graph, test):
            ((column, slot),) = test.reads[0]
            gives_it = above.maps_one_column and above.writes[0][1] == slot
            if gives_it and not set(test.traits.commutes).isdisjoint(above.traits.kinds):
                test = replace(test, reads=(((column, above.reads[0][0][1]),),))
                reason = f"tests the input of '{above.label}', with which its kind commutes"
                context.note("moved", test.label, reason)
        graph = graph.with_changed(test)
    return graph
