"""Runs the complaints example under real Airflow, as written and optimized."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.complaints_race import Race
from benchmarks.harness.command import flowopt
from benchmarks.harness.dag_files import EXAMPLES, as_written_twin, files_in
from benchmarks.harness.server import running_airflow

EXAMPLE = EXAMPLES / "complaints.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posts", type=int, default=400_000)
    posts = parser.parse_args().posts

    print(f"Making {posts:,} posts, and starting Airflow in a temporary folder.", flush=True)
    dag_files = files_in(EXAMPLES, "complaints*.py") | as_written_twin(EXAMPLE)
    with tempfile.TemporaryDirectory() as folder, running_airflow(dag_files) as airflow:
        race = Race(Path(folder), posts)
        params = [f"--param={name}={value}" for name, value in race.params.items()]
        print(flowopt(airflow.home, "explain", str(EXAMPLE), *params))

        seconds = []
        for label, dag_id in (("As written", "complaints_as_written"), ("Optimized", "complaints")):
            tasks = len(airflow.tasks(dag_id).keys() - {"flowopt_statistics"})
            print(f"{label + ':':<12}{tasks} task{'s' if tasks > 1 else ' '} ", end="", flush=True)
            seconds.append(race.time(airflow, dag_id))
            print(f"{seconds[-1]:6.1f} s from trigger to finish")

    print(f"\nThe optimized run was {seconds[0] / seconds[1]:.1f} times as fast.")
    print(f"The rows agree: both runs wrote the same {len(race.rows or ())} rows.")


if __name__ == "__main__":
    main()
