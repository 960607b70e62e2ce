import os
import time

import pytest

from airflow_flowopt import udf
from airflow_flowopt.runtime.machine.capacity import usable_cores
from airflow_flowopt.runtime.machine.cores import board_path

CORES = max(usable_cores(), 2)
THREADS = "current_setting('threads')"


@pytest.fixture
def other(rival, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__FLOWOPT__WORKERS", str(CORES))
    monkeypatch.setenv("AIRFLOW__FLOWOPT__CORE_GROUP", str(tmp_path))
    yield rival(path := board_path(str(tmp_path)), CORES)
    path.unlink(missing_ok=True)


def test_a_lone_flow_has_every_core(here, other):
    assert here.result(here.table(here.flow(), x=[1]).derive(x=THREADS)) == [(CORES,)]


def test_a_flow_keeps_to_the_core_that_is_left_and_learns_only_what_still_holds(here, other):
    @udf(pure=True)
    def process(x: int) -> int:
        time.sleep(0.01)
        return os.getpid()

    other.take(CORES - 1)
    rows = here.table(here.flow(), x=range(60)).derive(x=process, threads=THREADS)
    rows.write("out.parquet")
    local = here.run(rows.flow)
    assert set(here.rows()) == {(os.getpid(), 1)}
    ((record,),) = (run.records for run in local.history().runs())
    timed = {
        each.step: each.seconds for each in record.observations if each.seconds or each.startup
    }
    assert list(timed) == ["process"] and timed["process"] >= 0.5
    assert not record.stages


@pytest.mark.parametrize("declared", [{}, {"external": True}])
def test_a_flow_holds_no_core_while_it_waits(here, other, declared):
    @udf(**declared)
    def given_to_other(x: int) -> int:
        while (given := other.take(CORES)) < CORES and time.monotonic() < deadline:
            time.sleep(0.1)
        other.take(0)
        return given

    deadline = time.monotonic() + 60
    assert here.result(here.table(here.flow(), x=[1]).derive(x=given_to_other)) == [(CORES,)]


def test_a_flow_runs_if_its_file_for_sharing_cannot_be_had(here, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__FLOWOPT__CORE_GROUP", str(tmp_path))
    (path := board_path(str(tmp_path))).mkdir()
    try:
        assert here.result(here.table(here.flow(), x=[1])) == [(1,)]
    finally:
        path.rmdir()
    assert any("does not share the cores" in line for line in here.log)
