"""What needs no scheduler: the sensor's place and settings, its verdict, and its metrics."""

from contextlib import nullcontext
from datetime import timedelta
from unittest.mock import Mock

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.latest_only import LatestOnlyOperator
from airflow.sdk import DAG
from airflow.sdk._shared.observability.metrics import stats
from airflow.sdk._shared.observability.metrics.validators import stat_name_default_handler
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_flowopt import Flow
from airflow_flowopt.costs.statistics import Observation, RunRecord, TaskFacts, TaskRecord
from airflow_flowopt.sensors import metrics
from airflow_flowopt.sensors.verdict import pass_on_state
from benchmarks.harness.client import ENDING

GATE, SENSOR = ENDING


def copying(flow_id="copy", **settings):
    flow = Flow(flow_id, **settings)
    flow.read("in.csv").write("out.csv")
    return flow


def test_the_sensor_takes_from_default_args_only_where_to_run():
    plain = copying().to_dag().get_task(SENSOR)
    unwanted = {
        "retries": 3,
        "pool": "small",
        "execution_timeout": timedelta(seconds=1),
        "depends_on_past": True,
        "wait_for_downstream": True,
        "trigger_rule": "all_success",
        "on_failure_callback": print,
        "soft_fail": True,
        "timeout": 1,
        "outlets": ["x"],
    }
    wanted = {"queue": "etl", "run_as_user": "etl", "owner": "analytics"}
    sensor = copying(default_args=unwanted | wanted).to_dag().get_task(SENSOR)

    assert {n: getattr(sensor, n) for n in unwanted} == {n: getattr(plain, n) for n in unwanted}
    assert {name: getattr(sensor, name) for name in wanted} == wanted
    assert (sensor.retries, sensor.depends_on_past, sensor.pool) == (0, False, "default_pool")


def test_each_flow_of_a_dag_has_its_own_sensor():
    with DAG("two") as dag:
        copying("one").to_task_group()
        copying("two").to_task_group(prefix_group_id=False)
    assert dag.get_task(f"one.{GATE}").upstream_task_ids == {"one.write_out"}
    assert dag.get_task(f"two.{GATE}").upstream_task_ids == {"write_out"}
    assert dag.get_task(f"two.{SENSOR}").upstream_task_ids == {f"two.{GATE}"}


def test_no_branch_can_skip_the_sensor():
    flow = Flow("branching")
    flow.task(EmptyOperator, name="first") >> flow.task(LatestOnlyOperator, name="latest")
    assert flow.to_dag().get_task(GATE).upstream_task_ids == {"first"}


@pytest.mark.parametrize(
    ("rules", "fails"),
    [
        ([], True),
        (["all_success", "none_failed"], True),
        (["all_done"], False),
        (["all_success", "one_failed"], False),
    ],
)
def test_the_sensor_fails_with_the_run_so_that_a_clear_of_failed_tasks_takes_it_along(rules, fails):
    dag = copying().to_dag()
    last = dag.get_task("write_out")
    last >> EmptyOperator(task_id="tear_down", dag=dag).as_teardown()
    for number, rule in enumerate(rules):
        last >>= EmptyOperator(task_id=f"after_{number}", dag=dag, trigger_rule=rule)

    with (
        pytest.raises(AirflowFailException, match="'write_out' failed") if fails else nullcontext()
    ):
        pass_on_state(dag.get_task(SENSOR), {"write_out": "failed"})


def test_a_skip_reaches_a_task_that_was_put_after_the_sensor():
    dag = copying().to_dag()
    pass_on_state(dag.get_task(SENSOR), {"write_out": "skipped"})

    dag.leaves >> EmptyOperator(task_id="notify", dag=dag)
    with pytest.raises(AirflowSkipException):
        pass_on_state(dag.get_task(SENSOR), {"write_out": "skipped"})


@pytest.fixture
def statsd(monkeypatch):
    monkeypatch.setattr(stats, "_backend", backend := Mock())
    return backend


def run_of(*observations):
    tasks = (TaskFacts("t", "success", 1, 0, overhead=1.5),)
    return RunRecord("run", (TaskRecord("t", False, 3.0, observations),), tasks, 0.5)


def sent(method):
    """By name, which must pass Airflow's test for StatsD."""
    return {stat_name_default_handler(c.args[0]): c.args[1] for c in method.call_args_list}


def test_metrics_are_sent_with_tags_and_with_the_tags_in_their_names(statsd):
    metrics.publish("sales", run_of(Observation("k", "score", rows_out=7, calls=4, seconds=2.0)))

    assert sent(statsd.gauge) == {
        "flowopt.step.rows": 7,
        "flowopt.step.rows.sales.score": 7,
        "flowopt.step.calls": 4,
        "flowopt.step.calls.sales.score": 4,
    }
    statsd.gauge.assert_any_call("flowopt.step.rows", 7, tags={"dag_id": "sales", "step": "score"})
    assert sent(statsd.timing)["flowopt.step.duration.sales.score"] == timedelta(seconds=2)
    assert sent(statsd.timing)["flowopt.run.overhead.sales"] == timedelta(seconds=2)


def test_any_step_name_gives_a_valid_metric_name_of_its_own(statsd):
    names = ["a b", "a.b", "a_b", "a:b|c,d=e", "größe", "日本", "中国", "x" * 300, "x" * 301]
    observations = (Observation(name, name, rows_out=1) for name in names)
    metrics.publish("team.sales" * 25, run_of(*observations))

    named = sent(statsd.gauge).keys() - {"flowopt.step.rows"}
    assert [name.count(".") for name in named] == [4] * len(names)
