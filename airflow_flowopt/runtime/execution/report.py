"""Rows and time for each step, for the task log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from airflow_flowopt.model.graph import Graph, Node


@dataclass
class Report:
    rows: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    queries: list[tuple[tuple[Node, ...], float]] = field(default_factory=list)

    def lines(self, graph: Graph, nodes: Sequence[Node]) -> Iterator[str]:
        """A line for each step that ran. Steps merged into one query share its time."""
        query_of = {
            node.label: number
            for number, (merged, _) in enumerate(self.queries, 1)
            for node in merged
            if not node.function
        }
        by_label: dict[str, list[Node]] = {}
        for node in nodes:
            by_label.setdefault(node.label, []).append(node)
        for label, parts in by_label.items():
            timed = [self.seconds[node.name] for node in parts if node.name in self.seconds]
            if label in query_of and not any(node.function for node in parts):
                seconds = self.queries[query_of[label] - 1][1] + sum(timed)
                time = f"{seconds:.2f} s (query {query_of[label]})"
            elif timed:
                time = f"{sum(timed):.2f} s"
            else:
                continue
            notes = (self.notes[node.name] for node in parts if node.name in self.notes)
            yield ", ".join([f"{label}: {self._flow(graph, parts)}", time, *notes])

    def _flow(self, graph: Graph, parts: Sequence[Node]) -> str:
        work = [node for node in parts if not node.is_bookkeeping] or parts
        names = {node.name for node in work}
        inner = {name for node in work for name in node.inputs}
        taken = [n.inputs[0] for n in work if n.inputs and n.inputs[0] not in names]
        gives = self._total(graph, [node.name for node in work if node.name not in inner])
        if not taken:
            return f"{gives} rows out"
        return f"{self._total(graph, taken)} rows in, {gives} out"

    def _total(self, graph: Graph, names: Sequence[str]) -> str:
        counts = [self.rows_of(graph, name) for name in names]
        return "uncounted" if None in counts else f"{sum(count or 0 for count in counts):,}"

    def rows_of(self, graph: Graph, name: str) -> int | None:
        """A node's rows, if they or those of a neighbour with as many were counted."""
        node = graph[name]
        while node.name not in self.rows and node.traits.keeps_count:
            node = graph[node.inputs[0]]
        stack = [node]
        while stack:
            node = stack.pop()
            if node.name in self.rows:
                return self.rows[node.name]
            stack.extend(
                later
                for later, _ in graph.consumers[node.name]
                if later.traits.keeps_count or later.operation.verb == "write"
            )
        return None
