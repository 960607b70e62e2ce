"""Shows what the site's `task_policy` will make of a task, and leaves the task as it is."""

from copy import copy, deepcopy
from typing import Any

from airflow import settings as airflow_settings


def policed(task: Any) -> Any:
    """Airflow applies the policy to the DAG's own tasks later, and must be the first to."""
    twin = copy(task)
    for name in ("partial_kwargs", "upstream_task_ids", "downstream_task_ids"):
        if task.is_mapped:
            setattr(twin, name, _loosened(getattr(task, name)))
    vars(twin).update(_loosened(vars(twin)))
    airflow_settings.task_policy(twin)  # type: ignore[no-untyped-call]
    return twin


def _loosened(value: Any) -> Any:
    if type(value) is dict:
        # Policies commonly reach into the pod that an executor_config holds.
        return {k: (deepcopy if k == "executor_config" else _loosened)(v) for k, v in value.items()}
    if type(value) is list:
        return [_loosened(item) for item in value]
    return copy(value) if type(value) is set else value
