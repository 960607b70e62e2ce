"""Makes one record of a run, for the statistics sensor and for `flowopt run` alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_flowopt.costs.statistics import Knowledge, RunRecord, TaskFacts, TaskRecord
from airflow_flowopt.model.plan import Shape
from airflow_flowopt.runtime.cleaning.scratch import scratch_folder
from airflow_flowopt.runtime.cleaning.traces import now_and_then_forget_old_traces
from airflow_flowopt.runtime.history import History, failed_option_records, foreign_record
from airflow_flowopt.runtime.store import Store


@dataclass(frozen=True)
class Ending:
    """How a task went, as seen from outside."""

    state: str
    attempts: int = 0
    span: float | None = None
    """Seconds from when it could have started until its end."""
    working: float | None = None
    """Seconds in its operator."""
    members: dict[str, float] = field(default_factory=dict)
    """If it ran several operators: the seconds in each, by step."""


def gathered(
    history: History,
    folder: Store,
    run_id: str,
    shape: Shape,
    endings: Mapping[str, Ending],
    closing_overhead: float = 0.0,
) -> RunRecord:
    """Takes the tasks' records out of the run's folder. `endings` is by `Segment.task_id`."""
    records = history.gather(folder)
    now_and_then_forget_old_traces(folder)
    for segment in filter(shape.is_foreign, shape.segments):
        ending = endings.get(segment.task_id)
        if ending and (failures := _facts(segment.task_id, ending, None).failures):
            records += failed_option_records(shape, segment, failures)
        if ending and ending.state == "success" and ending.working is not None:
            alone = {} if segment.steps[1:] else {segment.steps[0]: ending.working}
            records.append(foreign_record(shape, segment, alone or ending.members))
    last = {record.task_id: record for record in records}
    tasks = (_facts(task_id, ending, last.get(task_id)) for task_id, ending in endings.items())
    return RunRecord(run_id, tuple(records), tuple(tasks), closing_overhead)


def keep(history: History, run: RunRecord) -> Knowledge:
    with scratch_folder() as scratch:
        return history.add(run, scratch)


def _facts(task_id: str, ending: Ending, record: TaskRecord | None) -> TaskFacts:
    failures = max(ending.attempts - (ending.state != "failed"), 0)
    overhead = None
    # A failure's time, and the wait for its retry, are no part of what a task usually costs.
    if record and ending.span is not None and not failures:
        overhead = max(ending.span - record.seconds, 0.0)
    return TaskFacts(task_id, ending.state, ending.attempts, failures, overhead)
