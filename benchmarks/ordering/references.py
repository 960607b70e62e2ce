"""Yardsticks that share no search code with the product."""

from math import exp, inf
from random import Random

from airflow_flowopt.optimizer.sequencing import Job, price


def optimum(jobs: list[Job], most_prefixes: int) -> float | None:
    """The least sum, by visiting every valid set of first jobs; None if there are too many."""
    needs = [(1 << j, sum(1 << i for i in job.after), job) for j, job in enumerate(jobs)]
    layer = {0: (0.0, 1.0)}
    for _ in jobs:
        most_prefixes -= len(layer)
        if most_prefixes < 0:
            return None
        longer: dict[int, tuple[float, float]] = {}
        for done, (seconds, rows) in layer.items():
            for bit, need, job in needs:
                if done & (need | bit) == need:
                    total = seconds + job.charge(rows)
                    if total < longer.get(done | bit, (inf,))[0]:
                        longer[done | bit] = (total, rows * job.selectivity)
        layer = longer
    return layer.popitem()[1][0]


def anneal(jobs: list[Job], rng: Random, moves: int) -> list[int]:
    """Simulated annealing from the written order, exchanging two adjacent runs of jobs."""
    size = len(jobs)
    order = list(range(size))
    rows = [1.0] * (size + 1)

    def lay_out(run: list[int], start: int) -> tuple[list[float], list[float]]:
        flowing, charged = [rows[start]], []
        for j in run:
            charged.append(jobs[j].charge(flowing[-1]))
            flowing.append(flowing[-1] * jobs[j].selectivity)
        return flowing, charged

    rows, seconds = lay_out(order, 0)
    best, total = order[:], price(jobs, order)
    lowest = total
    for move in range(moves):
        middle = rng.randrange(1, size)
        start = max(0, middle - 1 - int(rng.random() ** 3 * 16))
        stop = min(size, middle + 1 + int(rng.random() ** 3 * 16))
        first = order[start:middle]
        # The second run ends at the first job that has to stay behind the first run.
        tied = (i for i in range(middle, stop) if not jobs[order[i]].after.isdisjoint(first))
        stop = next(tied, stop)
        if stop == middle:
            continue
        run = order[middle:stop] + first
        flowing, charged = lay_out(run, start)
        extra = sum(charged) - sum(seconds[start:stop])
        temperature = total / size * 0.5 * 1e-4 ** (move / moves)
        if extra <= 0 or rng.random() < exp(-extra / temperature):
            order[start:stop], rows[start : stop + 1], seconds[start:stop] = run, flowing, charged
            total += extra
            if total < lowest:
                best, lowest = order[:], total
    return best
