"""Prints the gap to the optimum, and the planning time, for each family of chains."""

from argparse import ArgumentParser
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from statistics import mean, median
from time import process_time

from airflow_flowopt.optimizer.sequencing import Job, best_order, price
from benchmarks.ordering.baselines import greedy, swap
from benchmarks.ordering.instances import PUBLISHED_GRAPHS, published_chain, random_chain
from benchmarks.ordering.references import anneal, optimum

LINKS = (0.5, 1, 2, 5)  # from nearly free to nearly fixed
KINDS = {
    "no caps": [{}, {"growing": 0.3}],
    "caps": [{"growing": 0.1, "neutral": 0.5, "capped": 0.25}, {"growing": 0.2, "capped": 0.5}],
}
ANNEALING_MOVES_PER_JOB = 1_500


@dataclass
class Result:
    gaps: dict[str, float]  # percent above the optimum or the best known, for each contender
    proved: bool
    seconds: float


def measure(jobs: list[Job], rng: Random) -> Result:
    started = process_time()
    orders = {"flowopt": best_order(jobs)}
    seconds = process_time() - started
    orders |= {"greedy": greedy(jobs), "swap": swap(jobs)}
    prices = {name: price(jobs, order) for name, order in orders.items()}
    best = optimum(jobs, 2**20 if len(jobs) <= 20 else 1_000_000 // len(jobs))
    proved = best is not None
    if best is None:
        annealed = anneal(jobs, rng, ANNEALING_MOVES_PER_JOB * len(jobs))
        longer = best_order(jobs, effort=4)
        best = min(price(jobs, annealed), price(jobs, longer), *prices.values())
    gaps = {name: max(0, 100 * (paid / best - 1)) for name, paid in prices.items()}
    return Result(gaps, proved, seconds)


def families(rng: Random, quick: bool) -> Iterator[tuple[str, list[list[Job]]]]:
    sizes = {10: 1, 50: 1} if quick else {10: 5, 20: 2, 50: 2, 100: 1, 200: 1, 300: 1}
    for size, repeats in sizes.items():
        for kind, mixes in KINDS.items():
            shapes = [(links, mix) for links in LINKS for mix in mixes] * repeats
            chains = [random_chain(rng, size, links, **mix) for links, mix in shapes]
            yield f"random, {size} jobs, {kind}", chains
    if paths := sorted(PUBLISHED_GRAPHS.glob("P*.txt")):
        for kind, growing in [("filters only", 0.0), ("30% add rows", 0.3)][: 1 if quick else 2]:
            yield f"published, {kind}", [published_chain(rng, p, growing=growing) for p in paths]
    if not quick:
        yield "random, 1,000 jobs", [random_chain(rng, 1000, 2, **m[1]) for m in KINDS.values()]


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.ordering", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter chains")
    parser.add_argument("--seed", type=int, default=2027)
    arguments = parser.parse_args()
    rng = Random(arguments.seed)
    print("Gaps: mean / worst, in percent above the optimum if it is known, else the best found.")
    print("Time: median / worst, in milliseconds of processor time.\n")
    print("| Chains | Count | Optimum known | flowopt | greedy | swap | Time |")
    print("| --- " * 7 + "|")
    for name, chains in families(rng, arguments.quick):
        results = [measure(jobs, rng) for jobs in chains]
        gaps = [[result.gaps[contender] for result in results] for contender in results[0].gaps]
        times = [1000 * result.seconds for result in results]
        cells = [name, len(results), sum(result.proved for result in results)]
        cells += [f"{mean(each):.2f} / {max(each):.2f}" for each in gaps]
        cells += [f"{median(times):.1f} / {max(times):.1f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
