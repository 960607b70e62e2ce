"""Undoes the moves that gain nothing, since the author is shown every one."""

from bisect import bisect_left
from math import prod

from airflow_flowopt.optimizer.sequencing.chain import NOISE, Budget, Chain
from airflow_flowopt.optimizer.sequencing.jobs import rows_along

_WIDEST_BLOCK = 4
_PATIENCE = 6  # dearer positions that a block slides across in search of one that is not


def closest_to_written(chain: Chain, order: list[int], budget: Budget) -> list[int]:
    """An order that is no dearer, with fewer pairs of jobs out of their written order."""
    ceiling = chain.total(order) * (1 + NOISE)
    order = _with_written_tail(chain, order, ceiling)
    width = 1
    while width <= _WIDEST_BLOCK and budget.left > 0:
        closer = _sweep(chain, order, width, ceiling, budget)
        order, width = closer, width + 1 if closer is order else 1
    return order


def _with_written_tail(chain: Chain, order: list[int], ceiling: float) -> list[int]:
    """Once next to no rows are left, order no longer matters."""

    def from_position(start: int) -> list[int]:
        return order[:start] + sorted(order[start:])

    def affordable(start: int) -> bool:
        return chain.total(from_position(start)) <= ceiling

    return from_position(
        0 if affordable(0) else bisect_left(range(len(order)), True, key=affordable)
    )


def _sweep(chain: Chain, order: list[int], width: int, ceiling: float, budget: Budget) -> list[int]:
    """Slide each block of `width` jobs to the affordable place that undoes the most."""
    rows, slack = rows_along(chain.jobs, order, chain.rows), ceiling - chain.total(order)
    for start in range(chain.size - width + 1):
        if budget.left <= 0:
            break
        block = order[start : start + width]
        undone, shift = max(
            _best_slide(chain, order, rows, block, start, step, slack, budget) for step in (-1, 1)
        )
        if undone:
            budget.spend(3 * chain.size)
            closer = order[:start] + order[start + width :]
            closer[start + shift : start + shift] = block
            if (total := chain.total(closer)) <= ceiling:
                order, rows, slack = (
                    closer,
                    rows_along(chain.jobs, closer, chain.rows),
                    ceiling - total,
                )
    return order


def _best_slide(
    chain: Chain,
    order: list[int],
    rows: list[float],
    block: list[int],
    start: int,
    step: int,
    slack: float,
    budget: Budget,
) -> tuple[int, int]:
    """The most inversions undone for at most `slack` seconds in one direction, and the shift."""
    jobs = [chain.jobs[j] for j in block]
    selectivity = prod(job.selectivity for job in jobs)

    def block_seconds(rows: float) -> float:
        seconds = 0.0
        for job in jobs:
            seconds += job.charge(rows)
            rows *= job.selectivity
        return seconds

    mask = sum(1 << j for j in block)
    ties = chain.descendants if step < 0 else chain.ancestors
    entering = rows[start]
    extra = -block_seconds(entering)
    best, undone, affordable_at = (0, 0), 0, 0
    positions = range(start - 1, -1, -1) if step < 0 else range(start + len(block), chain.size)
    for distance, at in enumerate(positions, 1):
        j, passed = order[at], chain.jobs[order[at]]
        if ties[j] & mask or distance > affordable_at + _PATIENCE:
            break
        budget.spend(8)
        if step < 0:
            seconds, entering = passed.charge(rows[at] * selectivity), rows[at]
        else:
            seconds, entering = passed.charge(entering), entering * passed.selectivity
        extra += seconds - passed.charge(rows[at])
        undone += step * (2 * (mask >> j).bit_count() - len(block))
        if extra + block_seconds(entering) <= slack:
            affordable_at = distance
            if undone > best[0]:
                best = (undone, step * distance)
    return best
