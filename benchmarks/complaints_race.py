"""Times DAGs that make the complaints report, and compares the rows of every run."""

import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import pyarrow.parquet

from benchmarks.harness.client import Airflow
from dags_examples.complaints_data import ensure_data

Rows = Counter[tuple[tuple[str, object], ...]]


class Race:
    """One data set, generated before any clock starts."""

    def __init__(
        self, folder: Path, posts: int, file_format: str = "csv", distinct_share: float = 1.0
    ) -> None:
        ensure_data(folder, posts, file_format, distinct_share)
        self.params: Mapping[str, object] = {
            "folder": str(folder),
            "posts": posts,
            "format": file_format,
        }
        self.rows: Rows | None = None
        self._reports = folder / "report"

    def time(self, airflow: Airflow, dag_id: str) -> float:
        """Seconds from trigger to finish. Exits if the rows are not those of the first run."""
        shutil.rmtree(self._reports, ignore_errors=True)
        seconds = airflow.trigger(dag_id, self.params).wait(timeout=3600).seconds()
        (report,) = self._reports.glob("*.parquet")
        rows = Counter(tuple(row.items()) for row in pyarrow.parquet.read_table(report).to_pylist())
        if self.rows is None:
            self.rows = rows
        if rows != self.rows:
            raise SystemExit(
                f"The rows of {dag_id} differ from those of the first run.\n"
                f"Missing: {list(self.rows - rows)[:3]}\nExtra: {list(rows - self.rows)[:3]}"
            )
        return seconds
