"""The last task of a flow: it learns from the run, and then gives the run its state."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, BaseSensorOperator, TriggerRule

from airflow_flowopt.costs.statistics import Knowledge
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.plan import Shape
from airflow_flowopt.operators import settings
from airflow_flowopt.operators.check_in import EndedTask, count_unfinished, ended_tasks
from airflow_flowopt.operators.flow_in_dag import FlowInDag
from airflow_flowopt.sensors import verdict

if TYPE_CHECKING:
    from airflow.sdk import Context

SENSOR_ID = "flowopt_statistics"
# With no triggerer, the scheduler brings the sensor back after this long, and it looks again.
_LONGEST_DEFERRAL = timedelta(minutes=5)
# Of `default_args`, only what says where, as whom and in which runs the flow's tasks run.
_INHERITED = {
    *("queue", "executor", "executor_config", "run_as_user", "owner", "start_date", "end_date"),
    *("dag", "task_group", "params", "default_args"),
}
_DEFAULTS = {
    name: parameter.default
    for base in (BaseOperator, BaseSensorOperator)
    for name, parameter in inspect.signature(base.__init__).parameters.items()
    if parameter.default is not parameter.empty and name not in _INHERITED
} | {"retries": 0, "execution_timeout": None, "trigger_rule": TriggerRule.ALL_DONE_SETUP_SUCCESS}


class StatisticsSensor(BaseSensorOperator):
    """Gathers a run's statistics and re-optimizes. `Flow.to_dag()` adds one to every flow.

    :param written: the flow as its author wrote it.
    :param shape: the flow as it runs.
    :param flow: the flow's place in the DAG.
    """

    shallow_copy_attrs = ("written", "shape", "flow")

    def __init__(self, *, written: FlowSpec, shape: Shape, flow: FlowInDag, **kwargs: Any) -> None:
        super().__init__(**{**_DEFAULTS, **kwargs})
        self.written, self.shape, self.flow = written, shape, flow
        # A teardown runs after failures, fail_fast and short circuits. And `group >> task` passes
        # it by, so later tasks see the flow's own leaves, and need not wait for statistics.
        self.as_teardown(on_failure_fail_dagrun=True)

    def execute(self, context: Context) -> None:
        ended = self._wait_for_tasks(context["ti"])
        verdict.refuse_incomplete_shape(self.flow, ended, context)
        try:
            self._learn(ended, context)
        except Exception as error:  # Statistics only ever cost speed.
            self.log.warning("Statistics were not kept. %s: %s", type(error).__name__, error)
        try:
            self._clean_up(ended, context)
        except Exception as error:
            self.log.warning("Old runs were not removed. %s: %s", type(error).__name__, error)
        ours = (task_id for task_id in self.flow.task_ids.values() if task_id in ended)
        verdict.pass_on_state(self, {task_id: ended[task_id].state for task_id in ours})

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> None:
        """Whether the trigger fired, failed or timed out, the tasks' states tell what to do."""
        self.execute(context)

    def _wait_for_tasks(self, ti: Any) -> dict[str, EndedTask]:
        """A leaf can be skipped or `upstream_failed` while a task before it still runs."""
        ended = ended_tasks(self.flow, ti)
        if not (pending := sorted(set(self.flow.task_ids.values()) - ended.keys())):
            return ended
        tasks = ti.dag_id, ti.run_id, pending, ti.map_index
        if count_unfinished(*tasks):
            from airflow_flowopt.sensors.triggers import TasksEndedTrigger

            self.log.info("Waiting for %s.", ", ".join(pending))
            self.defer(
                trigger=TasksEndedTrigger(*tasks), method_name="execute", timeout=_LONGEST_DEFERRAL
            )
        return ended_tasks(self.flow, ti)

    def _learn(self, ended: Mapping[str, EndedTask], context: Any) -> None:
        from airflow_flowopt.operators.gathering import gathered, keep
        from airflow_flowopt.operators.host import AirflowHost
        from airflow_flowopt.runtime.history import History
        from airflow_flowopt.sensors import metrics
        from airflow_flowopt.sensors.timing import Timeline

        host = AirflowHost(self.dag, context, lambda line: self.log.warning("%s", line))
        folder, timeline = self.flow.run_folder(context, host), Timeline(self.flow, ended, context)
        history, endings = History(folder, self.flow.flow_id, host.log), timeline.endings()
        run_id, closing = context["run_id"], timeline.closing_overhead()
        run = gathered(history, folder, run_id, self.shape, endings, closing)
        if not run.records:
            self.log.info("No step has run that is not in the statistics already.")
            return
        metrics.publish(self.dag_id, run)
        if context["dag_run"].clear_number and any(r.run_id == run_id for r in history.runs()):
            self.log.info("This run was counted before it was cleared, and does not count again.")
            return
        knowledge = keep(history, run)
        self.log.info(
            "Measured %s: %.2f s in steps and %.2f s of overhead. Runs in the statistics: %s.",
            ", ".join(dict.fromkeys(o.step for r in run.records for o in r.observations))
            or "no step",
            sum(record.seconds for record in run.records),
            metrics.overhead(run),
            knowledge.runs,
        )
        self._propose(knowledge)

    def _clean_up(self, ended: Mapping[str, EndedTask], context: Any) -> None:
        from airflow_flowopt.operators.host import AirflowHost
        from airflow_flowopt.runtime.cleaning.hand_offs import needs_no_hand_offs
        from airflow_flowopt.runtime.cleaning.runs import remove_run, sweep_runs

        folder = self.flow.run_folder(context, AirflowHost(self.dag, context))
        went_well = all(task.state in ("success", "skipped") for task in ended.values())
        if went_well and needs_no_hand_offs(self.shape):
            remove_run(folder)
        for swept in sweep_runs(folder.parent, settings.retention(), sparing=folder):
            self.log.info("Removed %s: %s", swept.what, swept.place)

    def _propose(self, knowledge: Knowledge) -> None:
        try:
            from airflow_flowopt.optimizer.proposals import proposal

            better = proposal(self.written, self.shape, knowledge)
        except Exception as error:
            self.log.warning("The flow was not re-optimized. %s: %s", type(error).__name__, error)
        else:
            self.log.info("%s", better or "No other shape is expected to be clearly faster.")
