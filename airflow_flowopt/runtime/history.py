"""A flow's statistics in the store.

    <store>/statistics/<flow>/runs/<time>-<id>.json   the records of the last runs
    <store>/statistics/<flow>/knowledge.json          what was learned from them

Every run adds a file of its own, and the knowledge is learned anew from all of them. So runs that
end together need no lock, and a damaged or missing file only costs speed.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from airflow_flowopt.costs.learning import learn
from airflow_flowopt.costs.statistics import Knowledge, Observation, RunRecord, TaskRecord
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.plan import Segment, Shape
from airflow_flowopt.runtime.dag_folders import folder_in_dag
from airflow_flowopt.runtime.store import Store

RUNS_KEPT = 20
_KNOWLEDGE = "knowledge.json"
_RECORDS = "records"

Record = TypeVar("Record")


class History:
    def __init__(
        self, store: Store, flow_id: str, log: Callable[[str], None], dag_id: str | None = None
    ) -> None:
        self._flows = Store(store.root) / "statistics"
        self._flow_id, self._dag_id, self._log = flow_id, dag_id, log

    @cached_property
    def _folder(self) -> Store:
        return folder_in_dag(self._flows, self._flow_id, self._dag_id)

    def own_knowledge(self) -> Knowledge | None:
        return self._read(self._folder, _KNOWLEDGE, Knowledge)

    def knowledge(self) -> Knowledge:
        if own := self.own_knowledge():
            return own
        folder = folder_in_dag(self._flows, self._flow_id, self._flow_id)
        is_other = folder.path != self._folder.path
        common = self._read(folder, _KNOWLEDGE, Knowledge) if is_other else None
        return common if common and not common.is_of_one_dag else Knowledge()

    def runs(self) -> list[RunRecord]:
        """From the oldest to the newest."""
        folder = self._folder / "runs"
        found = (self._read(folder, name, RunRecord) for name in folder.whole_names()[-RUNS_KEPT:])
        return [run for run in found if run]

    def add(self, run: RunRecord, scratch: Path) -> Knowledge:
        """Keep a run's records, forget the oldest run, and refine the models."""
        folder = self._folder / "runs"
        folder.write(_new_name(), run, scratch)
        for name in folder.whole_names()[:-RUNS_KEPT]:
            folder.remove(name)
        knowledge = learn(self.runs())
        self._folder.write(_KNOWLEDGE, replace(knowledge, is_of_one_dag=True), scratch)
        return knowledge

    def leave(self, run: Store, record: TaskRecord, scratch: Path) -> None:
        """A task leaves its record in its run's folder. That never fails the task."""
        try:
            (run / _RECORDS).write(_new_name(), record, scratch)
        except FlowError as error:
            self._log(f"Statistics were not recorded. {error}")

    def gather(self, run: Store) -> list[TaskRecord]:
        """Take the records that a run's tasks have left, in the order of their attempts."""
        folder = run / _RECORDS
        found = [self._read(folder, name, TaskRecord) for name in folder.whole_names()]
        folder.remove()
        return [record for record in found if record]

    def _read(self, folder: Store, name: str, kind: type[Record]) -> Record | None:
        try:
            return folder.read(name, kind)
        except FlowError as error:
            self._log(f"Statistics in {name} are left out. {str(error).splitlines()[0]}")
            return None


def foreign_record(shape: Shape, segment: Segment, seconds: dict[str, float]) -> TaskRecord:
    """A foreign operator leaves no record, so all that is known of it is how long it took."""
    observed = []
    for name in filter(seconds.__contains__, segment.steps):
        option = getattr(shape.flow.by_name[name].operation, "option", "")
        key = shape.flow.definitions[name]
        observed.append(Observation(key, name, "airflow", startup=seconds[name], option=option))
    return TaskRecord(segment.task_id, False, sum(seconds.values()), tuple(observed))


def failed_option_records(shape: Shape, segment: Segment, failures: int) -> list[TaskRecord]:
    """The failed tries of an operator that is one of several, which tell how reliable it is."""
    name, *others = segment.steps
    if others or not (option := getattr(shape.flow.by_name[name].operation, "option", "")):
        return []
    seen = Observation(shape.flow.definitions[name], name, "airflow", option=option, failed=True)
    return [TaskRecord(segment.task_id, True, 0.0, (seen,))] * failures


def _new_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid4().hex[:8]}.json"
