"""The greedy and swap heuristics of Kougka, Gounaris and Simitsis's survey, section 4.1.1."""

from airflow_flowopt.optimizer.sequencing import Job


def greedy(jobs: list[Job]) -> list[int]:
    """Always take the available job that drops the most rows for its cost."""
    left = sorted(range(len(jobs)), key=lambda j: (jobs[j].selectivity - 1) / jobs[j].cost)
    order: dict[int, None] = {}
    while left:
        chosen = next(j for j in left if jobs[j].after <= order.keys())
        left.remove(chosen)
        order[chosen] = None
    return list(order)


def swap(jobs: list[Job]) -> list[int]:
    """Exchange neighbours for as long as that is cheaper."""
    order = list(range(len(jobs)))
    changed = True
    while changed:
        changed, rows = False, 1.0
        for at in range(len(order) - 1):
            a, b = jobs[order[at]], jobs[order[at + 1]]
            now = a.charge(rows) + b.charge(rows * a.selectivity)
            swapped = b.charge(rows) + a.charge(rows * b.selectivity)
            if swapped < now * (1 - 1e-12) and order[at] not in b.after:
                order[at], order[at + 1] = order[at + 1], order[at]
                changed = True
            rows *= jobs[order[at]].selectivity
    return order
