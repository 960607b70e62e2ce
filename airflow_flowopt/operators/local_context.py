"""What Airflow would hand a task, in a run that has no scheduler."""

import time
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import pendulum
from airflow.sdk import DAG
from airflow.sdk.exceptions import ParamValidationError
from airflow.sdk.execution_time import context as task_context

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.operators.host import date_variables

RETURN_VALUE = "return_value"


@dataclass(frozen=True)
class Request:
    """What a scheduler would decide about a run."""

    params: Mapping[str, Any] = field(default_factory=dict)
    date: datetime | None = None
    interval: tuple[datetime, datetime] | None = None
    run_id: str = field(default_factory=lambda: f"local_{uuid4().hex[:8]}")
    store: str | None = None
    started: float = field(default_factory=time.perf_counter)
    """When the wait for the run began."""


def context_of(
    dag: DAG,
    task: Any,
    request: Request,
    now: datetime,
    xcoms: dict[str, dict[str, Any]],
    states: Mapping[str, str],
) -> dict[str, Any]:
    date = pendulum.instance(request.date or (request.interval or [now])[0])
    start, end = map(pendulum.instance, request.interval or _interval_from(dag, date))
    dates = {"logical_date": date, "data_interval_start": start, "data_interval_end": end}
    run = SimpleNamespace(
        dag_id=dag.dag_id,
        run_id=request.run_id,
        run_after=end,
        start_date=now,
        clear_number=0,
        conf=dict(request.params),
        **dates,
    )
    ti = _TaskInstance(task, run, xcoms, states)
    return {
        **dates,
        **date_variables(date),
        "dag": dag,
        "dag_run": run,
        "run_id": request.run_id,
        "task": task,
        "ti": ti,
        "task_instance": ti,
        "params": _params(task or dag, request),
        "macros": task_context.MacrosAccessor(),
        "conn": task_context.ConnectionAccessor(),
        "var": {
            "json": task_context.VariableAccessor(deserialize_json=True),
            "value": task_context.VariableAccessor(deserialize_json=False),
        },
        "outlet_events": task_context.OutletEventAccessors(),
    }


def _params(owner: Any, request: Request) -> dict[str, Any]:
    params = deepcopy(owner.params)
    try:
        params.update(dict(request.params))
        return dict(params.validate())
    except ParamValidationError as error:
        raise FlowError(str(error).split("\n\n")[0]) from None


class _TaskInstance:
    """As much of a task instance as operators and templates commonly use."""

    map_index, try_number, max_tries = -1, 1, 0

    def __init__(
        self, task: Any, run: Any, xcoms: dict[str, dict[str, Any]], states: Mapping[str, str]
    ) -> None:
        self.task, self.task_id = task, task and task.task_id
        self.dag_id, self.run_id = run.dag_id, run.run_id
        self._xcoms, self._states = xcoms, states

    def xcom_push(self, key: str, value: Any, **_: Any) -> None:
        self._xcoms.setdefault(self.task_id, {})[key] = value

    def xcom_pull(
        self, task_ids: Any = None, key: str = RETURN_VALUE, default: Any = None, **_: Any
    ) -> Any:
        if task_ids is None or isinstance(task_ids, str):
            return self._xcoms.get(task_ids or self.task_id, {}).get(key, default)
        return [self.xcom_pull(task_id, key, default) for task_id in task_ids]

    def get_task_states(self, *_: Any, **__: Any) -> Mapping[str, Mapping[str, str]]:
        return {self.run_id: self._states}

    def get_relevant_upstream_map_indexes(self, *_: Any, **__: Any) -> None:
        return None


def _interval_from(dag: DAG, date: pendulum.DateTime) -> tuple[datetime, datetime]:
    """The data interval that a backfill of this date would have."""
    if "DataInterval" not in type(dag.timetable).__name__:
        return date, date
    from airflow.serialization.encoders import coerce_to_core_timetable
    from airflow.timetables.base import TimeRestriction

    timetable = coerce_to_core_timetable(dag.timetable)
    earliest = TimeRestriction(earliest=date, latest=None, catchup=True)
    found = timetable.next_dagrun_info(last_automated_data_interval=None, restriction=earliest)
    interval = found and found.data_interval
    return (interval.start, interval.end) if interval else (date, date)
