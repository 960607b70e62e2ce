"""What the suite needs to know of a flow."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from benchmarks.harness.postgres import Database

DAGS = Path(__file__).parent / "dags"
CONNECTION = "postgres_default"
ENGINES = ("duckdb", "polars", "pandas", "spark")

Rows = Counter[tuple[tuple[str, object], ...]]


@dataclass(frozen=True)
class Place:
    """Where a case puts its data. Both are empty at first, and the case's alone while it runs."""

    folder: Path
    database: Database
    """Airflow knows it as `CONNECTION`."""


@dataclass(frozen=True)
class Data:
    """An input, made before any clock starts."""

    params: Mapping[str, object]
    """Every contender is triggered with these."""
    take_output: Callable[[], pa.Table]
    """Gives what the last run wrote, and removes it, so that no run passes on another's work."""


@dataclass(frozen=True)
class Case:
    name: str
    flow_file: Path
    """Builds one `Flow`, with a literal id."""
    flow_id: str
    files: tuple[Path, ...]
    """The baselines' DAG files, and the modules that they and the flow import."""
    sizes: Mapping[str, int]
    """`warm-up`, `small` and `large`, in rows of the main source."""
    prepare: Callable[[Place, int, int], Data]
    """Takes a size and a seed."""
    has_functions: bool
    fastest_engine: Mapping[str, str]
    """Which of `ENGINES` stands for B at each size, as `--contenders` with all four has shown."""

    def dag_id(self, contender: str) -> str:
        """`flowopt`, `A`, `C`, or `B-` and an engine."""
        suffixes = {"flowopt": "", "A": "_task_a_step", "C": "_hand_tuned"}
        suffixes |= {f"B-{engine}": f"_on_{engine}" for engine in ENGINES}
        return self.flow_id + suffixes[contender]


def rows_of(table: pa.Table) -> Rows:
    """In no order. Engines add floats in different orders, so their last bits are left open."""
    return Counter(
        tuple(
            (name, float(f"{value:.9g}") if isinstance(value, float) else value)
            for name, value in row.items()
        )
        for row in table.to_pylist()
    )
