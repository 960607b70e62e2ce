"""Rows, work and money for each node, in any order of one flow's nodes."""

from collections.abc import Mapping, Sequence
from math import inf, prod

from airflow_flowopt.costs import priors
from airflow_flowopt.model.graph import Graph, Node, slots
from airflow_flowopt.model.plan import NodeEstimate

# Keeps long chains of filters or explodes within what a float can multiply.
_FEWEST_ROWS, _MOST_ROWS = 1e-100, 1e100


class CostModel:
    """Fixes each node's selectivity where it is first seen, which is at its written position.

    A node's rows are then a product of factors that moves leave alone, so every order of a chain
    ends with the same rows.
    """

    def __init__(self, written: Graph, cores: int = 1) -> None:
        self.cores = cores
        self._factors: dict[tuple[str, str], float] = {}
        self._values = dict(written.distinct)
        self._writers: dict[str, tuple[str, float]] = {}
        self._latest = written, self._estimated(written)

    def estimates(self, graph: Graph) -> Mapping[str, NodeEstimate]:
        if graph is not self._latest[0]:
            self._latest = graph, self._estimated(graph)
        return self._latest[1]

    def _estimated(self, graph: Graph) -> Mapping[str, NodeEstimate]:
        found: dict[str, NodeEstimate] = {}
        for node in graph:
            rows = [found[name].rows_out for name in node.inputs]
            rows_out = self.rows_out(node, rows)
            self._note_values(node, rows_out)
            rows_in = rows[0] if rows else rows_out
            calls = min(rows_in, self.most_calls(node)) if node.function else 0.0
            if node.function:
                seconds = priors.cost(node) * calls + priors.CALL_OVERHEAD * rows_in
            else:
                hinted = node.hints.cost is not None
                seconds = priors.cost(node) * (rows_in if hinted or not rows else sum(rows))
            dollars = calls * node.function.price if node.function else 0.0
            found[node.name] = NodeEstimate(rows_in, rows_out, seconds, calls, dollars)
        return found

    def rows_out(self, node: Node, rows: Sequence[float]) -> float:
        if not rows and node.hints.rows is not None:
            return max(node.hints.rows, _FEWEST_ROWS)
        if not rows:
            return priors.SOURCE_ROWS if node.traits.sets_order else 1.0
        if (key := (node.name, node.traits.kind)) not in self._factors:
            self._factors[key] = _first_estimate(node, rows) / _base(node, rows)
        rows_out = self._factors[key] * _base(node, rows) / node.prefiltered
        return min(max(rows_out, _FEWEST_ROWS), _MOST_ROWS)

    def most_calls(self, node: Node) -> float:
        """The distinct inputs of a function whose equal inputs share a call."""
        if not node.shares_calls:
            return inf
        return self._combinations(node)

    def parallelism(self, node: Node) -> float:
        """By how much its elapsed time is less than its work."""
        if (function := node.function) is None:
            return 1 if node.operation.verb == "task" else self.cores
        if function.effect == "external":
            allowed = (function.rate_limit or inf) * max(priors.cost(node), _FEWEST_ROWS)
            return min(function.concurrency, allowed)
        return self.cores if function.effect == "pure" and node.traits.row_wise else 1

    def _note_values(self, node: Node, rows: float) -> None:
        if node.traits.kind == "relabel":
            for old, new in zip(slots(node.reads[0]), slots(node.writes), strict=False):
                if old in self._values:
                    self._values.setdefault(new, self._values[old])
        for slot in (slot for slot in node.written_slots if slot not in self._writers):
            self._writers[slot] = (node.name, rows)
            if node.traits.row_wise and node.traits.keeps_count and node.traits.passes_columns:
                repeats = self._combinations(node) if node.traits.repeatable else inf
                self._values.setdefault(slot, repeats)

    def _combinations(self, node: Node) -> float:
        """Columns of one writer have at most as many combinations as it has rows."""
        by_writer: dict[tuple[str, float], float] = {}
        for slot in sorted(node.read_slots):
            writer = self._writers.get(slot, ("", inf))
            by_writer[writer] = by_writer.get(writer, 1.0) * self._values.get(slot, inf)
        return prod(min(values, rows) for (_, rows), values in by_writer.items())


def _base(node: Node, rows: Sequence[float]) -> float:
    """What a node's rows are in proportion to."""
    sides = [rows[side] for side in node.traits.row_wise]
    return prod(sides) if sides else sum(rows)


def _first_estimate(node: Node, rows: Sequence[float]) -> float:
    if node.hints.rows is not None:
        return node.hints.rows
    if node.hints.selectivity is not None:
        return node.hints.selectivity * rows[0]
    # A join most often looks the rows of the larger side up in the smaller.
    base = max((rows[side] for side in node.traits.row_wise), default=sum(rows))
    return base * priors.selectivity(node, base)
