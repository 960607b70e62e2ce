"""Times the complaints example against hand-written DAGs under a real scheduler."""

import argparse
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.complaints_race import Race
from benchmarks.harness.client import Airflow
from benchmarks.harness.dag_files import EXAMPLES, files_in
from benchmarks.harness.server import running_airflow

BASELINES = Path(__file__).parent / "baselines"
OURS = "flowopt"
DAG_IDS = {
    OURS: "complaints",
    "A": "complaints_task_a_step",
    "B-duckdb": "complaints_on_duckdb",
    "B-polars": "complaints_on_polars",
    "B-pandas": "complaints_on_pandas",
    "C": "complaints_hand_tuned",
}
DEFAULT_CONTENDERS = (OURS, "A", "B-polars", "C")
VARIANTS = {"csv": ("csv", 1.0), "parquet": ("parquet", 1.0), "repeated": ("csv", 0.1)}
"""The source's format, and the share of its texts that are distinct."""
WARM_UP_POSTS = 1000


def main() -> None:
    options = _options()
    dag_files = files_in(BASELINES, "complaints*.py")
    if OURS in options.contenders:
        dag_files |= files_in(EXAMPLES, "complaints*.py")
    with tempfile.TemporaryDirectory() as scratch, running_airflow(dag_files) as airflow:
        print("Warm-up, not counted")
        _run_rounds(airflow, Race(Path(scratch, "warm-up"), WARM_UP_POSTS), options.contenders, 1)
        for variant in options.variants:
            print(f"\n{variant}: {options.posts:,} posts")
            race = Race(Path(scratch, variant), options.posts, *VARIANTS[variant])
            _print_summary(_run_rounds(airflow, race, options.contenders, options.rounds))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posts", type=int, default=700_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--contenders", nargs="+", choices=DAG_IDS, default=DEFAULT_CONTENDERS)
    return parser.parse_args()


def _run_rounds(
    airflow: Airflow, race: Race, contenders: Sequence[str], rounds: int
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(rounds):
        first = round_ % len(contenders)  # so that nobody always runs first
        for name in (*contenders[first:], *contenders[:first]):
            times[name].append(race.time(airflow, DAG_IDS[name]))
            print(f"  round {round_ + 1}  {name:<9}{times[name][-1]:7.1f} s", flush=True)
    return times


def _print_summary(times: Mapping[str, Sequence[float]]) -> None:
    """Ratios are taken within a round, since a machine's speed drifts between rounds."""
    reference = next(iter(times))
    print(f"\n| Contender | Median | Range | Time over {reference}'s |\n| --- | --- | --- | --- |")
    for name, seconds in times.items():
        ratio = statistics.median(a / b for a, b in zip(seconds, times[reference], strict=True))
        spread = f"{min(seconds):.1f}-{max(seconds):.1f} s"
        print(f"| {name} | {statistics.median(seconds):.1f} s | {spread} | {ratio:.2f}x |")
    print("\nEvery run wrote the same rows.")


if __name__ == "__main__":
    main()
