"""The state that a run would have had without its statistics sensor.

Airflow judges a run by its leaves alone. The sensor has taken the place of the flow's.
"""

from collections.abc import Mapping
from typing import Any

from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_flowopt.operators.check_in import (
    EndedTask,
    changed_shape,
    refuse_other_shapes,
    standing,
)
from airflow_flowopt.operators.flow_in_dag import FlowInDag, clearing_of

_FAILED = ("failed", "upstream_failed")


def refuse_incomplete_shape(flow: FlowInDag, ended: Mapping[str, EndedTask], context: Any) -> None:
    run = context["dag_run"]
    refuse_other_shapes(flow, standing(flow, ended.values(), clearing_of(run)))
    # A worker can see a deploy before the scheduler does, or after.
    for task_id in flow.task_ids.values():
        is_absent = task_id not in ended or ended[task_id].state == "removed"
        if is_absent and _is_due(context["dag"].get_task(task_id), run.logical_date):
            raise changed_shape(f"the run has no task '{task_id}'")


def pass_on_state(sensor: Any, states: Mapping[str, str]) -> None:
    """Fails or skips the sensor if its flow's leaves call for that. `states` is by task id."""
    leaves = {states.get(t.task_id) for t in sensor.upstream_list if _would_be_leaf(t, sensor)}
    # With fail_fast, a failure leaves the tasks after it skipped, which Airflow counts as done.
    deciding = set(states.values()) if sensor.dag.fail_fast else leaves
    if not deciding.isdisjoint(_FAILED):
        failed = ", ".join(f"'{name}'" for name, state in states.items() if state == "failed")
        raise AirflowFailException(
            f"The run fails because {failed or 'a task before the flow'} failed. See the log "
            "there. When you clear it, clear its downstream tasks too."
        )
    if "skipped" in leaves and sensor.downstream_task_ids:
        raise AirflowSkipException("A last task of the flow was skipped.")


def _would_be_leaf(task: Any, sensor: Any) -> bool:
    after = (other for other in task.downstream_list if not isinstance(other, type(sensor)))
    return not _is_ignored(task) and all(map(_is_ignored, after))


def _is_ignored(task: Any) -> bool:
    return bool(task.is_teardown and not task.on_failure_fail_dagrun)


def _is_due(task: Any, date: Any) -> bool:
    """Airflow leaves a task out of the runs outside its own dates."""
    return date is None or bool((task.start_date or date) <= date <= (task.end_date or date))
