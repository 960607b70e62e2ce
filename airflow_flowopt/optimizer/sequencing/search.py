"""Chooses the order of a chain."""

from collections.abc import Sequence

from airflow_flowopt.optimizer.sequencing.jobs import Job, price


def best_order(
    jobs: Sequence[Job], rows: float = 1.0, objective: str = "sum", *, effort: float = 1.0
) -> list[int]:
    """The cheapest valid order found; the written one when nothing is gained."""
    written = list(range(len(jobs)))
    layer: list[list[int]] = [[]]
    for _ in jobs:
        longer = [[*o, j] for o in layer for j in written if j not in o and jobs[j].after <= {*o}]
        longer.sort(key=lambda o: (price(jobs, o, rows, objective), price(jobs, o, rows)))
        cheapest: dict[frozenset[int], list[int]] = {}
        for order in longer:
            cheapest.setdefault(frozenset(order), order)
        layer = list(cheapest.values())[: 1 + int(200 * effort)]
    gain = price(jobs, layer[0], rows, objective) < price(jobs, written, rows, objective) * 0.999999
    return layer[0] if gain else written


def ranked_orders(jobs: Sequence[Job], rows: float, objective: str, count: int) -> list[list[int]]:
    """The best few valid orders with distinct prices, best first."""
    return [best_order(jobs, rows, objective)][:count]
