"""One real Airflow for the whole test run, with the examples and the DAGs in dags/."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from benchmarks.harness.client import Airflow, Run
from benchmarks.harness.dag_files import EXAMPLES, as_written_twin, files_in
from benchmarks.harness.server import running_airflow

TEST_DAGS = Path(__file__).parent / "dags"


def pytest_itemcollected(item: pytest.Item) -> None:
    if "airflow" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.scheduler)


@pytest.fixture(scope="session")
def airflow() -> Iterator[Airflow]:
    dag_files = files_in(EXAMPLES) | files_in(TEST_DAGS)
    dag_files |= as_written_twin(EXAMPLES / "complaints.py")
    # Tests wait for many short hops, and time none of them.
    eager = {"AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.25"}
    with running_airflow(dag_files, eager) as server:
        yield server


@pytest.fixture
def start(airflow: Airflow, tmp_path: Path) -> Callable[..., Run]:
    """Triggers a DAG whose `folder` is `tmp_path`, which holds numbers.csv: n from 1 to 5."""
    (tmp_path / "numbers.csv").write_text("n\n1\n2\n3\n4\n5\n")

    def trigger(dag_id: str, *, date: str | None = None, **params: object) -> Run:
        return airflow.trigger(dag_id, {"folder": str(tmp_path), **params}, date=date)

    return trigger
