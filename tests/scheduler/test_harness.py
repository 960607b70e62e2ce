import psutil
import pytest

from benchmarks.harness.client import AirflowError
from benchmarks.harness.server import running_airflow
from benchmarks.harness.waiting import wait_until
from benchmarks.suite.arena import Race
from benchmarks.suite.cases.complaints import posts_in


@pytest.mark.scheduler
def test_an_import_error_is_raised_and_leaves_no_process_or_folder_behind():
    earlier = set(psutil.Process().children(recursive=True))
    with running_airflow({"broken.py": "from airflow.sdk import DAG\n1 / 0\n"}) as airflow:
        with pytest.raises(AirflowError, match=r"(?s)broken\.py.*ZeroDivisionError"):
            airflow.trigger("broken")
        started = set(psutil.Process().children(recursive=True)) - earlier

    assert len(started) >= 3
    assert not airflow.home.exists()
    wait_until(lambda: not any(map(is_alive, started)), "Airflow's processes to end", timeout=30)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_race_ends_when_a_run_writes_other_rows(airflow, tmp_path):
    race = Race(airflow, posts_in(tmp_path, posts=300))
    race.time("complaints")
    race.rows.popitem()

    with pytest.raises(SystemExit, match="The rows of complaints differ"):
        race.time("complaints")
