"""Times the whole planner, from a written flow to its plan, on long and branching flows.

python -m benchmarks.planning
"""

import random
import statistics
import time

from airflow_flowopt import Flow, udf
from airflow_flowopt.authoring.steps import Rows
from airflow_flowopt.optimizer.planning import plan
from airflow_flowopt.optimizer.shaping import shape_of

SIZES = (50, 200, 1000)
SEEDS = (101, 102, 103)


@udf(pure=True)
def score(value: int) -> int:
    return value + 1


def chain(steps: int, seed: int, branching: bool) -> Flow:
    """Functions and filters that depend on recent columns; with joins and forks, if branching."""
    draw, flow = random.Random(seed), Flow("generated")
    rows: Rows = flow.read("input.parquet").select("c0")
    columns = ["c0"]
    while len(flow.drafts) < steps - 1:
        number, column, kind = len(flow.drafts), draw.choice(columns[-12:]), draw.random()
        if branching and kind < 0.04:
            side = flow.read(f"side{number}.parquet").select("key", f"s{number}")
            side = side.derive(**{f"c{number}": score.bind(value=f"s{number}")})
            rows = rows.join(side.rename(**{f"k{number}": "key"}), on={column: f"k{number}"})
            rows.hint(selectivity=draw.uniform(0.9, 1.1))
            columns.append(f"c{number}")
        elif branching and kind < 0.05:
            rows.filter(f"{column} > {number}").write(f"out{number}.parquet")
        elif kind < 0.55:
            rows = rows.derive(**{f"c{number}": score.bind(value=column)})
            rows.hint(cost=10 ** draw.uniform(-6, -3))
            columns.append(f"c{number}")
        else:
            rows = rows.filter(f"{column} > {number}").hint(selectivity=draw.uniform(0.9, 1))
    rows.write("out.parquet")
    return flow


def main() -> None:
    print("| Flow | Steps | Planning, median and worst | Work saved |\n| --- | --- | --- | --- |")
    for branching in (False, True):
        for steps in SIZES:
            seconds, saved = [], []
            for seed in SEEDS:
                flow = chain(steps, seed, branching)
                started = time.perf_counter()
                planned = plan(shape_of(flow.spec()))
                seconds.append(time.perf_counter() - started)
                written = plan(shape_of(flow.spec(), optimize=False))
                saved.append(1 - planned.estimate.work / written.estimate.work)
            print(
                f"| {'joins and forks' if branching else 'one chain'} | {steps:,} "
                f"| {statistics.median(seconds):.2f} s, {max(seconds):.2f} s "
                f"| {statistics.median(saved):.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
