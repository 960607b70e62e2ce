"""Where the values in a node's rows came from, as far back as a rule may reach."""

from collections.abc import Iterator, Sequence

from airflow_flowopt.model.graph import Graph, Node, slots
from airflow_flowopt.optimizer.precedence import row_by_row_above


def within_stage_above(graph: Graph, node: Node) -> list[Node]:
    """A later stage is planned again from its hand-off, so it can rely on nothing before that."""
    above = list(row_by_row_above(graph, node))
    handed_off = (graph.ancestors[each.name] for each in above if each.traits.kind == "hand-off")
    earlier = frozenset[str]().union(*handed_off)
    return [each for each in above if each.name not in earlier]


def maps_behind(node: Node, above: Sequence[Node]) -> Iterator[Node]:
    """The functions of one value that the node's only input has been through, the last first."""
    writers = {
        slots(each.writes)[0]: each
        for each in above
        if each.maps_one_column or each.traits.kind == "copy"
    }
    while writer := writers.get(slots(node.reads[0])[0]):
        if writer.function:
            yield writer
        node = writer


def keeps_type(graph: Graph, node: Node) -> bool:
    """Whether a function of one value gives the type that it takes, as far as that is known."""
    given = graph.types.get(slots(node.writes)[0])
    return bool(given) and graph.types.get(slots(node.reads[0])[0], given) == given
