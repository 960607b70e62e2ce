"""What follows a run's work: learning from it, clean-up, and the search for a better shape."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow_flowopt.costs.statistics import Knowledge
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.plan import Shape
from airflow_flowopt.operators import settings
from airflow_flowopt.operators.check_in import EndedTask
from airflow_flowopt.operators.flow_in_dag import FlowInDag
from airflow_flowopt.operators.gathering import gathered, keep
from airflow_flowopt.operators.host import AirflowHost
from airflow_flowopt.runtime.cleaning.hand_offs import needs_no_hand_offs
from airflow_flowopt.runtime.cleaning.runs import remove_run, sweep_runs
from airflow_flowopt.runtime.history import History
from airflow_flowopt.sensors import metrics
from airflow_flowopt.sensors.timing import Timeline


class Closing:
    """None of it changes a row, so its errors are only logged."""

    def __init__(
        self,
        written: FlowSpec,
        shape: Shape,
        flow: FlowInDag,
        ended: Mapping[str, EndedTask],
        context: Any,
    ) -> None:
        self._written, self._shape, self._flow = written, shape, flow
        self._ended, self._context, self._log = ended, context, context["task"].log
        self._host = AirflowHost(
            context["dag"], context, lambda line: self._log.warning("%s", line)
        )
        self._knowledge: Knowledge | None = None

    def learn(self) -> None:
        with self._logging("Statistics were not kept"):
            self._knowledge = self._learned()

    def finish(self) -> None:
        with self._logging("Old runs were not removed"):
            self._clean_up()
        if self._knowledge:
            with self._logging("The flow was not re-optimized"):
                from airflow_flowopt.optimizer.proposals import proposal

                better = proposal(self._written, self._shape, self._knowledge)
                self._log.info("%s", better or "No other shape is expected to be clearly faster.")

    @contextmanager
    def _logging(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._log.warning("%s. %s: %s", outcome, type(error).__name__, error)

    def _learned(self) -> Knowledge | None:
        flow, context = self._flow, self._context
        folder, timeline = (
            flow.run_folder(context, self._host),
            Timeline(flow, self._ended, context),
        )
        dag_id, run_id = context["dag"].dag_id, context["run_id"]
        history, endings = History(folder, flow.flow_id, self._host.log, dag_id), timeline.endings()
        run = gathered(history, folder, run_id, self._shape, endings, timeline.closing_overhead())
        if not run.records:
            self._log.info("No step has run that is not in the statistics already.")
            return None
        metrics.publish(dag_id, run)
        if context["dag_run"].clear_number and any(r.run_id == run_id for r in history.runs()):
            self._log.info("This run was counted before it was cleared, and does not count again.")
            return None
        knowledge = keep(history, run)
        self._log.info(
            "Measured %s: %.2f s in steps and %.2f s of overhead. Runs in the statistics: %s.",
            ", ".join(dict.fromkeys(o.step for r in run.records for o in r.observations))
            or "no step",
            sum(record.seconds for record in run.records),
            metrics.overhead(run),
            knowledge.runs,
        )
        return knowledge

    def _clean_up(self) -> None:
        folder = self._flow.run_folder(self._context, self._host)
        went_well = all(task.went_well for task in self._ended.values())
        if went_well and needs_no_hand_offs(self._shape):
            remove_run(folder)
        for swept in sweep_runs(folder.parent, settings.retention(), sparing=folder):
            self._log.info("Removed %s: %s", swept.what, swept.place)
