import pytest

from airflow_flowopt import udf
from airflow_flowopt.authoring.dag_factory import build_dag


@udf(pure=True, cost=0.01)
def slow(n: int) -> int:
    return n + 1


def barrier(n: int) -> int:
    return n


@pytest.fixture(autouse=True)
def four_machines(monkeypatch):
    monkeypatch.setenv("AIRFLOW__FLOWOPT__MACHINES", "4")


def shaped(step):
    step.write("out.parquet")
    shape = build_dag(step.flow)[1].shape
    reasons = " ".join(each.reason for each in shape.decisions if each.rule == "fan_out")
    return [segment.task_id for segment in shape.segments], reasons


def test_long_work_is_shared_out_and_still_runs_on_one_machine(here):
    rows = here.table(here.flow(), n=[1, 2]).hint(rows=100_000).derive(m=slow)

    tasks, reasons = shaped(rows)
    here.run(rows.flow)

    assert tasks == ["deal_slow", "share_slow", "write_out"]
    assert "to 4 workers" in reasons
    assert here.rows() == [(1, 2), (2, 3)]


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (lambda rows: rows, "no hint or lock"),
        (lambda rows: rows.hint(rows=100), "where it takes about"),
        (lambda rows: rows.hint(rows=100_000).derive(k=barrier), "must not run twice"),
    ],
)
def test_work_that_is_unknown_short_or_after_a_barrier_stays(here, before, reason):
    tasks, reasons = shaped(before(here.table(here.flow(), n=[1])).derive(m=slow))

    assert tasks == ["write_out"]
    assert reason in reasons


def test_a_recovery_point_after_the_barrier_allows_it(here):
    rows = here.table(here.flow(), n=[1]).hint(rows=100_000).derive(k=barrier).recovery_point()

    assert shaped(rows.derive(m=slow))[0] == ["barrier", "deal_slow", "share_slow", "write_out"]


@pytest.mark.parametrize("setting", [("MACHINES", "1"), ("DISABLED_RULES", "fan_out")])
def test_one_machine_or_the_switch_turns_it_off(here, monkeypatch, setting):
    monkeypatch.setenv(f"AIRFLOW__FLOWOPT__{setting[0]}", setting[1])

    rows = here.table(here.flow(), n=[1]).hint(rows=100_000).derive(m=slow)

    assert shaped(rows)[0] == ["write_out"]
