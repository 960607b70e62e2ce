"""Tags the DAGs that hold a plan, as Airflow loads them. It shows the Plan tabs by that tag."""

from typing import Any

from airflow.policies import hookimpl

TAG = "flowopt-plan"
_PLAN_BEGINS = '{"flow":{"version":'
"""In the `doc_json` of the task that holds it."""


def holds_plan(doc_json: object) -> bool:
    return isinstance(doc_json, str) and doc_json.startswith(_PLAN_BEGINS)


@hookimpl(trylast=True)  # After the policy that rewrites DAGs.
def dag_policy(dag: Any) -> None:
    if any(holds_plan(task.doc_json) for task in dag.tasks):
        dag.tags = {*dag.tags, TAG}
