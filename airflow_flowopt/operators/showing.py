"""Puts into a DAG all that the UI needs to show its plan without importing the DAG's file.

It all follows from the file, its lock and the settings, so it never makes a new DAG version.
"""

import json
from typing import Any

from airflow_flowopt.costs.statistics import Beliefs, Knowledge
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.plan import Plan
from airflow_flowopt.model.serialization import document
from airflow_flowopt.operators.flow_in_dag import FlowInDag
from airflow_flowopt.operators.plan_link import add_plan_link
from airflow_flowopt.optimizer.mermaid import plan_in_markdown


def show(
    dag: Any,
    written: FlowSpec,
    planned: Plan,
    place: FlowInDag,
    holder: Any,
    *,
    rewritten: bool = False,
    locked: Beliefs | None = None,
) -> None:
    """`holder` is the task in whose `doc_json` the plan is kept."""
    embedded = {
        "flow": document(written),
        "plan": document(planned),
        "locked": document(Knowledge(models=locked or {})),
        "place": {"name": place.name, "task_ids": dict(place.task_ids), "rewritten": rewritten},
    }
    holder.doc_json = json.dumps(embedded, separators=(",", ":"))
    dag.doc_md = "\n\n".join(filter(None, [dag.doc_md, plan_in_markdown(place.name, planned)]))
    for task_id in place.task_ids.values():
        add_plan_link(dag.get_task(task_id))
