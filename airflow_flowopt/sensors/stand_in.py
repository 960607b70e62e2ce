"""In a run that went well, the last task does the sensor's work and skips it.

That spares the run a task, which takes over a second. In any doubt, the sensor runs.
"""

import time
from collections.abc import Callable
from typing import Any

from airflow_flowopt.operators.after_success import after_success
from airflow_flowopt.operators.check_in import EndedTask, ended_tasks
from airflow_flowopt.sensors.statistics import StatisticsSensor
from airflow_flowopt.sensors.verdict import refuse_incomplete_shape

Hook = Callable[[Any, Any], Any]


def stand_in_hook(sensor: StatisticsSensor, authors_hook: Hook | None) -> Hook:
    """The `post_execute` hook of a task that may be its flow's last."""

    def hook(context: Any, result: Any) -> None:
        from airflow.sdk.execution_time.callback_runner import create_executable_runner

        log = context["task"].log
        if authors_hook:
            runner = create_executable_runner(authors_hook, context["outlet_events"], logger=log)
            runner.run(context, result)
        try:
            _stand_in(sensor, context)
        except Exception as error:
            log.warning("The run is left to '%s'. %s", sensor.task_id, error)

    return hook


def _stand_in(sensor: StatisticsSensor, context: Any) -> None:
    from airflow.sdk.execution_time import task_runner
    from airflow.sdk.execution_time.comms import SkipDownstreamTasks

    ti, flow, gate = context["ti"], sensor.flow, context["dag"].get_task(sensor.gate_id)
    around = gate.downstream_task_ids | sensor.upstream_task_ids | sensor.downstream_task_ids
    if around != {gate.task_id, sensor.task_id}:  # An author has tied a task to them.
        return
    ended = ended_tasks(flow, ti) if len(flow.task_ids) > 1 else {}
    so_far = time.time() - ti.start_date.timestamp()
    own = {"task_id": ti.task_id, "state": "success", "duration": so_far, "map_index": -1}
    ended[ti.task_id] = EndedTask(ti, own)
    if ended.keys() != set(flow.task_ids.values()) or not all(t.went_well for t in ended.values()):
        return
    refuse_incomplete_shape(flow, ended, context)
    closing = sensor.closing(ended, context)
    closing.learn()
    # Asked last, since a deploy may add tasks to the run at any time.
    in_run = ti.get_task_states(ti.dag_id, run_ids=[ti.run_id])[ti.run_id]
    if in_run.keys() == set(context["dag"].task_ids):
        skipped: list[Any] = [gate.task_id, sensor.task_id]
        task_runner.SUPERVISOR_COMMS.send(SkipDownstreamTasks(tasks=skipped))
        after_success(context["task"], closing.finish)
