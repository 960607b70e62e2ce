"""Each task says in XCom when it began, and in which shape of its flow.

Airflow lets a deploy change a run's tasks midway, and calls the mixture a success. Check-ins show
such a mixture with no help from the store, which a foreign task's worker may not see.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from airflow.sdk.exceptions import AirflowFailException

from airflow_flowopt.operators.flow_in_dag import FlowInDag, clearing_of

_KEY = "flowopt_check_in"
_ENDED = ("success", "skipped", "removed", "failed", "upstream_failed")


@dataclass(frozen=True)
class CheckIn:
    flow_id: str
    shape: str
    clearing: str
    attempts: int
    """Since the task was last cleared."""
    started: float
    """When its worker took it up, which is about when its duration began to count."""
    entered: float
    """When its own work began, after the DAG file was parsed."""


class EndedTask:
    """A task that has reached its final state, as the running task `ti` can see it."""

    def __init__(self, ti: Any, breadcrumb: Mapping[str, Any]) -> None:
        self.task_id: str = breadcrumb["task_id"]
        self.state: str = breadcrumb["state"]
        self.duration: float | None = breadcrumb["duration"]
        self._ti, self._map_index = ti, breadcrumb["map_index"]

    @property
    def went_well(self) -> bool:
        return self.state in ("success", "skipped")

    @cached_property
    def check_in(self) -> CheckIn | None:
        """None if no worker has run it. After a clear, this may be from before."""
        found = self._ti.xcom_pull(task_ids=self.task_id, key=_KEY, map_indexes=self._map_index)
        return CheckIn(**found) if found else None


def ended_tasks(flow: FlowInDag, ti: Any) -> dict[str, EndedTask]:
    """The flow's, and those that have left the DAG and so may have been the flow's."""
    ours = set(flow.task_ids.values())
    return {
        crumb["task_id"]: EndedTask(ti, crumb)
        for crumb in ti.get_task_breadcrumbs(ti.dag_id, ti.run_id)
        if (crumb["task_id"] in ours or crumb["state"] == "removed")
        and (ti.map_index < 0 or crumb["map_index"] in (ti.map_index, -1))
    }


def count_unfinished(dag_id: str, run_id: str, task_ids: list[str], map_index: int) -> int:
    from airflow.sdk import TaskInstanceState
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    states = ["null", *(state.value for state in TaskInstanceState if state not in _ENDED)]
    return RuntimeTaskInstance.get_ti_count(
        dag_id, None if map_index < 0 else map_index, task_ids, run_ids=[run_id], states=states
    )


def check_in(flow: FlowInDag, context: Mapping[str, Any]) -> None:
    """Join the run, unless it began in another shape."""
    ti, clearing = context["ti"], clearing_of(context["dag_run"])
    # Each earlier task passed this test too, so one speaks for all. The sensor asks every one.
    refuse_other_shapes(flow, islice(standing(flow, ended_tasks(flow, ti).values(), clearing), 1))
    attempts = ti.try_number - ti.max_tries + (context["task"].retries or 0)
    times = ti.start_date.timestamp(), time.time()
    ours = CheckIn(flow.flow_id, flow.shape, clearing, max(attempts, 1), *times)
    ti.xcom_push(_KEY, asdict(ours))


def check_in_hook(flow: FlowInDag, next_hook: Callable[[Any], Any] | None) -> Callable[[Any], None]:
    """A foreign operator's `pre_execute` hook."""

    def hook(context: Mapping[str, Any]) -> None:
        from airflow.sdk.execution_time.callback_runner import create_executable_runner

        ti, log = context["ti"], context["task"].log
        is_scheduled = hasattr(ti, "get_task_breadcrumbs")
        # Hooks run again each time that an operator resumes from deferral.
        if is_scheduled and not ti.xcom_pull(ti.task_id, key=_KEY, map_indexes=ti.map_index):
            check_in(flow, context)
        if next_hook:
            create_executable_runner(next_hook, context["outlet_events"], logger=log).run(context)

    return hook


def standing(flow: FlowInDag, tasks: Iterable[EndedTask], clearing: str) -> Iterator[EndedTask]:
    """Those whose work counts for the run: done since the last clear, or spared by it."""
    for task in tasks:
        found = task.check_in
        counts = found and (found.clearing == clearing or task.state == "success")
        if found and counts and found.flow_id == flow.flow_id:
            yield task


def refuse_other_shapes(flow: FlowInDag, tasks: Iterable[EndedTask]) -> None:
    for task in tasks:
        if task.state == "removed":
            raise changed_shape(f"'{task.task_id}' ran, and is no longer in the DAG")
        if task.check_in and task.check_in.shape != flow.shape:
            raise changed_shape(f"'{task.task_id}' ran before the change")


def changed_shape(evidence: str) -> AirflowFailException:
    return AirflowFailException(
        f"The flow's tasks have changed since this run began: {evidence}. Work could be left "
        "undone or done twice. Clear the whole run, or start a new one."
    )
