"""When the statistics sensor fails or skips."""

from collections.abc import Mapping, Sequence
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
_PASS_FAILURE_ON = ("all_success", "none_failed", "none_failed_min_one_success")


def refuse_incomplete_shape(flow: FlowInDag, ended: Mapping[str, EndedTask], context: Any) -> None:
    run = context["dag_run"]
    refuse_other_shapes(flow, standing(flow, ended.values(), clearing_of(run)))
    # A worker can see a deploy before the scheduler does, or after.
    for task_id in flow.task_ids.values():
        is_absent = task_id not in ended or ended[task_id].state == "removed"
        if is_absent and _is_due(context["dag"].get_task(task_id), run.logical_date):
            raise changed_shape(f"the run has no task '{task_id}'")


def pass_on_state(sensor: Any, states: Mapping[str, str]) -> None:
    """Fails or skips the sensor if the flow's last tasks call for that. `states` is by task id.

    In a run that fails, it fails too. "Clear only failed" then has it look at the shape again.
    """
    last = sensor.dag.get_task(sensor.gate_id).upstream_list
    failed_last = [task for task in last if states.get(task.task_id) in _FAILED]
    # With fail_fast, a failure leaves the tasks after it skipped, which Airflow counts as done.
    is_cut_short = sensor.dag.fail_fast and any(state in _FAILED for state in states.values())
    if is_cut_short or _fail_the_run(failed_last):
        failed = ", ".join(f"'{name}'" for name, state in states.items() if state == "failed")
        raise AirflowFailException(
            f"The run fails because {failed or 'a task before the flow'} failed. See the log "
            "there. When you clear it, clear its downstream tasks too."
        )
    if sensor.downstream_task_ids and any(states.get(t.task_id) == "skipped" for t in last):
        raise AirflowSkipException("A last task of the flow was skipped.")


def _fail_the_run(failed: Sequence[Any]) -> bool:
    """Whether their failure reaches one of the leaves by which Airflow judges a run."""
    waiting, seen = list(failed), set()
    while waiting:
        task = waiting.pop()
        followers = [other for other in task.downstream_list if not _is_ignored(other)]
        if not followers and not _is_ignored(task):
            return True
        for follower in followers:
            if follower.trigger_rule in _PASS_FAILURE_ON and follower.task_id not in seen:
                seen.add(follower.task_id)
                waiting.append(follower)
    return False


def _is_ignored(task: Any) -> bool:
    return bool(task.is_teardown and not task.on_failure_fail_dagrun)


def _is_due(task: Any, date: Any) -> bool:
    """Airflow leaves a task out of the runs outside its own dates."""
    return date is None or bool((task.start_date or date) <= date <= (task.end_date or date))
