"""One deploy reorders rewritten DAGs. Each run finishes its work, or fails and says why."""

import pytest

from benchmarks.harness.waiting import wait_until

REACHED = {
    "reordered_by_hints": ("first", "success"),
    "reordered_while_running": ("first", "running"),
    "reordered_before_the_end": ("last", "success"),
    "reordered_when_done": ("second", "success"),
    "reordered_elsewhere": ("first", "running"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reordered")


@pytest.fixture(scope="module")
def runs(airflow, start_in, folder):
    airflow.set_pool("held_for_a_reorder", 0)
    runs = {dag_id: start_in(folder / dag_id, dag_id) for dag_id in REACHED}
    for dag_id, (task_id, state) in REACHED.items():
        runs[dag_id].wait_for_task(task_id, state)
    # It is `running` before its worker has parsed the file.
    wait_until((folder / "reordered_while_running" / "begun").exists, "the slow task to begin")
    (airflow.home / "reordered").touch()
    airflow.parse_again("reordered_by_hints")
    for run in runs.values():
        run.wait_for_task("second", "removed")
    airflow.set_pool("held_for_a_reorder", 1)
    (folder / "reordered_elsewhere" / "go").touch()
    return runs


@pytest.mark.parametrize("dag_id", list(REACHED)[:3])
def test_work_merged_into_a_task_that_has_begun_fails_the_run(runs, folder, dag_id):
    run = runs[dag_id].wait("failed")
    assert run.states()["first"] == "failed"
    assert "'first' began before a deploy merged 'second' into it" in run.details()["note"]
    wait_until((folder / dag_id / "alerts").exists, "the DAG's failure callback")


def test_no_task_builds_on_undone_work_until_a_clear_has_done_it(runs, folder):
    run, done = runs["reordered_by_hints"].wait("failed"), folder / "reordered_by_hints" / "done"
    assert done.read_text().split() == ["first"]
    run.clear("first", "load").wait()
    assert done.read_text().split() == ["first", "second", "first", "load"]


def test_a_running_task_whose_members_stay_goes_on(runs):
    assert runs["reordered_elsewhere"].wait().tries()["first"] == 1


def test_a_run_that_has_done_the_reordered_work_goes_on(runs, folder):
    runs["reordered_when_done"].wait()
    done = folder / "reordered_when_done" / "done"
    assert done.read_text().split() == ["first", "second", "load"]
