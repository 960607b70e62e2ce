"""Seeded ordering problems: random graphs, chains like real flows, and published graphs."""

from math import inf
from pathlib import Path
from random import Random

from airflow_flowopt.optimizer.sequencing import Job

PUBLISHED_GRAPHS = Path(__file__).parents[3] / "shared" / "data" / "precedence_graphs"


def random_chain(
    rng: Random,
    size: int,
    links: float,
    *,
    growing: float = 0.0,
    neutral: float = 0.0,
    capped: float = 0.0,
) -> list[Job]:
    """A job follows `links` others on average; the keywords are shares of the jobs."""
    return [
        Job(
            cost=10 ** rng.uniform(0, 2),
            selectivity=1.0 if rng.random() < neutral else _selectivity(rng, size, growing),
            after=frozenset(i for i in range(j) if rng.random() < 2 * links / size),
            cap=10 ** rng.uniform(-1.5, 0) if rng.random() < capped else inf,
        )
        for j in range(size)
    ]


def published_chain(rng: Random, path: Path, *, growing: float = 0.0) -> list[Job]:
    """One of Scholl and Klein's assembly lines, with its task times as costs."""
    times, _, links = path.read_text().split("<task times>")[1].partition("<precedence relations>")
    costs = [float(time) for time in times.split()[1::2]]
    pairs = [tuple(map(int, pair.split(","))) for pair in links.split("<end>")[0].split()]
    return [
        Job(
            cost,
            _selectivity(rng, len(costs), growing),
            frozenset(first - 1 for first, second in pairs if second - 1 == j),
        )
        for j, cost in enumerate(costs)
    ]


def _selectivity(rng: Random, size: int, growing: float) -> float:
    """Nearer to 1 in a longer chain, or only the first few jobs would matter."""
    kept: float = rng.uniform(0.05, 1) ** min(1, 6 / size)
    return 1 / kept if rng.random() < growing else kept
