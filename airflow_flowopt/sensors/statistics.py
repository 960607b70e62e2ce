"""The last task of a flow: it learns from the run, and fails it if work was left undone."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, BaseSensorOperator

from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.plan import Shape
from airflow_flowopt.operators.check_in import EndedTask, count_unfinished, ended_tasks
from airflow_flowopt.operators.flow_in_dag import FlowInDag
from airflow_flowopt.sensors import verdict
from airflow_flowopt.sensors.defaults import airflows_own

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_flowopt.sensors.closing import Closing

SENSOR_ID = "flowopt_statistics"
# With no triggerer, the scheduler brings the sensor back after this long, and it looks again.
_LONGEST_DEFERRAL = timedelta(minutes=5)
_DEFAULTS = airflows_own(BaseOperator, BaseSensorOperator)


class StatisticsSensor(BaseSensorOperator):
    """Gathers a run's statistics and re-optimizes. `Flow.to_dag()` adds one to every flow.

    :param written: the flow as its author wrote it.
    :param shape: the flow as it runs.
    :param flow: the flow's place in the DAG.
    :param gate_id: the empty task between the flow's last tasks and this one.
    """

    shallow_copy_attrs = ("written", "shape", "flow")

    def __init__(
        self, *, written: FlowSpec, shape: Shape, flow: FlowInDag, gate_id: str, **kwargs: Any
    ) -> None:
        super().__init__(**{**_DEFAULTS, **kwargs})
        self.written, self.shape, self.flow, self.gate_id = written, shape, flow, gate_id
        # A teardown runs after failures, fail_fast and short circuits. And `group >> task` passes
        # it by, so later tasks see the flow's own leaves, and need not wait for statistics.
        self.as_teardown(on_failure_fail_dagrun=True)

    def execute(self, context: Context) -> None:
        ended = self._wait_for_tasks(context["ti"])
        verdict.refuse_incomplete_shape(self.flow, ended, context)
        closing = self.closing(ended, context)
        closing.learn()
        closing.finish()
        ours = (task_id for task_id in self.flow.task_ids.values() if task_id in ended)
        verdict.pass_on_state(self, {task_id: ended[task_id].state for task_id in ours})

    def closing(self, ended: Mapping[str, EndedTask], context: Any) -> Closing:
        from airflow_flowopt.sensors.closing import Closing

        return Closing(self.written, self.shape, self.flow, ended, context)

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
