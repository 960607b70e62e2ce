"""Cluster policies. Every Airflow process loads these, so they import nothing until needed."""

from collections.abc import Generator
from typing import Any

from airflow.policies import hookimpl

TAG = "flowopt"


@hookimpl(trylast=True)  # The site's own policies see the DAG as it was written.
def dag_policy(dag: Any) -> None:
    if TAG in dag.tags:
        from airflow_flowopt.rewriting.rewrite import optimize

        optimize(dag)


@hookimpl(wrapper=True)
def task_policy(task: Any) -> Generator[None, Any, Any]:
    """The site's policy has met each member of a merged task, and must not count twice."""
    restore = task.settings_kept() if hasattr(type(task), "settings_kept") else None
    result = yield
    if restore:
        restore()
    return result
