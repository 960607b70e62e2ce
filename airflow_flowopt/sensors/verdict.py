"""When the statistics sensor fails or skips."""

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
    """The flow's last tasks decide the run themselves, except here. `states` is by task id."""
    (gate,) = sensor.upstream_list
    # What an author has put after the sensor must fare as it would after those tasks.
    last = set(map(states.get, gate.upstream_task_ids)) if sensor.downstream_task_ids else set()
    # With fail_fast, a failure leaves the tasks after it skipped, which Airflow counts as done.
    deciding = set(states.values()) if sensor.dag.fail_fast else last
    if not deciding.isdisjoint(_FAILED):
        failed = ", ".join(f"'{name}'" for name, state in states.items() if state == "failed")
        raise AirflowFailException(
            f"The run fails because {failed or 'a task before the flow'} failed. See the log "
            "there. When you clear it, clear its downstream tasks too."
        )
    if "skipped" in last:
        raise AirflowSkipException("A last task of the flow was skipped.")


def _is_due(task: Any, date: Any) -> bool:
    """Airflow leaves a task out of the runs outside its own dates."""
    return date is None or bool((task.start_date or date) <= date <= (task.end_date or date))
