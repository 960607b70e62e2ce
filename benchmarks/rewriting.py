"""Times ordinary DAGs under the real scheduler: as written, rewritten, and merged by hand.

python -m benchmarks.rewriting [--chain 20] [--fan-out 100] [--rounds 3] [--retries 0]
"""

import argparse
import os
from statistics import median

from benchmarks.harness.client import Airflow
from benchmarks.harness.server import running_airflow

WAYS = ("written", "rewritten", "by_hand")
HEAD = """
from airflow.sdk import DAG, task

def work(n):
    return (n * 31 + 7) % 1009

with DAG({dag_id!r}, default_args={{"retries": {retries}}}, tags={tags}) as dag:
"""
BODIES = {
    "chain": """
    value = 1
    for index in range({size}):
        name = "last" if index == {size} - 1 else f"t{{index}}"
        value = {decorator}(work).override(task_id=name)(value)
""",
    "fan_out": """
    def total(values):
        return sum(values)

    parts = [{decorator}(work).override(task_id=f"t{{n}}")(n) for n in range({size})]
    {decorator}(total).override(task_id="last")(parts)
""",
}
BY_HAND = {
    "chain": """
    @task
    def last():
        value = 1
        for _ in range({size}):
            value = work(value)
        return value

    last()
""",
    "fan_out": """
    @task
    def last():
        return sum(work(n) for n in range({size}))

    last()
""",
}


def dag_file(kind: str, way: str, size: int, retries: int) -> str:
    """The rewritten DAG differs from the written one by its tag and its decorator."""
    is_rewritten = way == "rewritten"
    decorator = "task.flowopt(idempotent=True, cost=0.001)" if is_rewritten else "task"
    head = HEAD.format(dag_id=f"{kind}_{way}", retries=retries, tags=["flowopt"] * is_rewritten)
    body = (BY_HAND if way == "by_hand" else BODIES)[kind]
    return head + body.format(size=size, decorator=decorator)


def timed(airflow: Airflow, dag_id: str) -> tuple[float, object]:
    """Seconds from trigger to finish, and the last task's result."""
    run = airflow.trigger(dag_id).wait()
    path = f"/dags/{dag_id}/dagRuns/{run.run_id}/taskInstances/last/xcomEntries/return_value"
    return run.seconds(), airflow.get(path)["value"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chain", type=int, default=20)
    parser.add_argument("--fan-out", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--written-rounds", type=int, default=1, help="these take far longer")
    parser.add_argument("--retries", type=int, default=0, help="of each task")
    arguments = parser.parse_args()
    sizes = {"chain": arguments.chain, "fan_out": arguments.fan_out}
    files = {
        f"{kind}_{way}.py": dag_file(kind, way, size, arguments.retries)
        for kind, size in sizes.items()
        for way in WAYS
    }
    print(f"{os.cpu_count()} cores; medians, from trigger to finish")
    print("| DAG | Way | Tasks | Seconds | Range | Times faster |\n| --- | --- |" + " ---: |" * 4)
    with running_airflow(files) as airflow:
        for name in files:
            airflow.wait_for_dag(name.removesuffix(".py"))
        for kind, size in sizes.items():
            runs: dict[str, list[tuple[float, object]]] = {way: [] for way in WAYS}
            for number in range(max(arguments.rounds, arguments.written_rounds)):
                for way in WAYS:
                    if number < (
                        arguments.written_rounds if way == "written" else arguments.rounds
                    ):
                        runs[way].append(timed(airflow, f"{kind}_{way}"))
            if len(results := {result for each in runs.values() for _, result in each}) > 1:
                raise SystemExit(f"The results of {kind} differ: {results}")
            seconds = {way: [time for time, _ in each] for way, each in runs.items()}
            for way, times in seconds.items():
                print(
                    f"| {kind} of {size} | {way} | {len(airflow.tasks(f'{kind}_{way}'))} "
                    f"| {median(times):.2f} | {min(times):.2f}-{max(times):.2f} "
                    f"| {median(seconds['written']) / median(times):.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
