"""Moves a costly function that feeds several branches into them, behind their own filters.

The copies share their calls, so no input is computed twice.
"""

from dataclasses import replace

from airflow_flowopt.model.graph import Graph, Node, rewired, slots, with_input
from airflow_flowopt.optimizer.context import Context
from airflow_flowopt.optimizer.precedence import Link
from airflow_flowopt.optimizer.rules.remove_unused import without_unused


def distribute_over_forks(graph: Graph, context: Context) -> Graph:
    forks = [name for name, edges in graph.consumers.items() if len(edges) > 1]
    while forks:
        run = _run_ending_at(graph, forks.pop(0))
        best, best_gain, moved = graph, 0.0, run
        for start in (index for index, node in enumerate(run) if node.is_costly):
            if not context.can_try(graph, run[-1].label):
                break
            changed = _distributed(graph, run[start:])
            if (gain := context.gain(graph, changed, run[-1].label)) > best_gain:
                best, best_gain, moved = changed, gain, run[start:]
        if best is not graph:
            for node in moved:
                reason = f"runs in each branch that needs it, which saves {best_gain:.0%}"
                context.note("split", node.label, reason)
        graph = best
    return graph


def _run_ending_at(graph: Graph, fork: str) -> list[Node]:
    """The row-wise steps that lead up to a fork and could be copied, in order."""
    run: list[Node] = []
    node = graph.by_name.get(fork)
    while node and len(node.inputs) == 1 and Link(node).is_movable and Link(node).is_row_wise:
        if node.traits.external or (run and len(graph.consumers[node.name]) > 1):
            break
        run.insert(0, node)
        node = graph[node.inputs[0]]
    return run


def _distributed(graph: Graph, run: list[Node]) -> Graph:
    source, fork = run[0].inputs[0], run[-1].name
    nodes = {node.name: node for node in graph if node not in run}
    types = dict(graph.types)
    for index, (consumer, side) in enumerate(graph.consumers[fork], 1):
        suffix = f"/{fork}.{index}"
        mapping: dict[str, str] = {}
        relabels = consumer.traits.kind == "relabel"
        if relabels:
            nodes[consumer.name], mapping = _relabel_before(consumer, run, suffix)
            types.update({new: types[old] for old, new in mapping.items() if old in types})
        previous = consumer.name if relabels else source
        copies = []
        for node in run:
            copies.append(with_input(node.renamed(node.name + suffix, mapping), 0, previous))
            previous = copies[-1].name
        if relabels:
            nodes = {name: rewired(n, {consumer.name: previous}) for name, n in nodes.items()}
        else:
            nodes[consumer.name] = with_input(nodes[consumer.name], side, previous)
        nodes.update((copy.name, copy) for copy in copies)
    return without_unused(replace(graph, types=types).with_nodes(nodes.values()))


def _relabel_before(relabel: Node, run: list[Node], suffix: str) -> tuple[Node, dict[str, str]]:
    """The branch's relabelling, moved ahead of the run, and the slots of the run in the branch."""
    written = frozenset[str]().union(*(node.written_slots for node in run))
    touched = written.union(*(node.read_slots for node in run))
    mapping = dict(zip(slots(relabel.reads[0]), slots(relabel.writes), strict=True))
    mapping |= {slot: slot + suffix for slot in sorted(touched - mapping.keys())}
    carried = [slot for slot in mapping if slot not in written]
    moved = replace(
        relabel,
        inputs=run[0].inputs,
        reads=(tuple((slot, slot) for slot in carried),),
        writes=tuple((slot, mapping[slot]) for slot in carried),
    )
    return moved, mapping
