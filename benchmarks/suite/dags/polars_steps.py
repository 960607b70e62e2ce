"""A chain of Polars steps from CSV files to a report, as one task or as a task for each step."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, task

Step = Callable[[Any, Path], Any]
"""Takes the lazy frame so far, if there is one, and the folder of the data."""


def report_in(folder: Path | str) -> str:
    Path(folder, "report").mkdir(exist_ok=True)
    return str(Path(folder, "report", "baseline.parquet"))


def task_a_step(dag_id: str, steps: Sequence[Step]) -> DAG:
    """The last step's task also writes the report."""

    def run(position: int, earlier: str | None, params: Any = None) -> str:
        import polars as pl

        folder, step = Path(params["folder"]), steps[position]
        path = report_in(folder) if step is steps[-1] else str(folder / f"{position}.parquet")
        step(pl.scan_parquet(earlier) if earlier else None, folder).sink_parquet(
            path, compression="lz4"
        )
        return path

    with DAG(dag_id) as dag:
        rows: Any = None
        for position, step in enumerate(steps):
            rows = task(run, task_id=step.__name__)(position, rows)
    return dag
