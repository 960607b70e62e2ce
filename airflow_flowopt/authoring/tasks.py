"""Builds Airflow's tasks from a flow's shape, in the DAG or task group that is open."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from airflow_flowopt.authoring.drafts import Draft
from airflow_flowopt.authoring.flow import Flow
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.operations import Task
from airflow_flowopt.model.serialization import document
from airflow_flowopt.operators.foreign import condition_hook
from airflow_flowopt.operators.segment import SegmentOperator
from airflow_flowopt.optimizer.planning import plan
from airflow_flowopt.runtime.program import Program


def add_tasks(flow: Flow, written: FlowSpec, names: Mapping[Draft, str], program: Program) -> None:
    shape = program.shape
    tasks: dict[str, Any] = {}
    task_ids: dict[str, str] = {}
    by_step: dict[str, Any] = {}
    for segment in shape.segments:
        options = {
            k: v for k, v in asdict(segment.options).items() if k != "keep" and v is not None
        }
        options["task_id"] = segment.task_id
        step = shape.flow.by_name[segment.steps[0]]
        if isinstance(step.operation, Task):
            recipe = flow.recipes[step.operation.key]
            if step.when:
                options["pre_execute"] = condition_hook(step, recipe.arguments.get("pre_execute"))
            try:
                task = recipe.build(options, lambda draft: by_step[names[draft]].output)
            except (TypeError, ValueError, RuntimeError) as error:
                raise step.error(error) from error
        else:
            if segment.follows:
                options["trigger_rule"] = "none_failed"
            task = SegmentOperator(
                program=program,
                segment=segment,
                task_ids=task_ids,
                do_xcom_push=True,
                multiple_outputs=False,
                doc_md="Steps: " + ", ".join(f"`{name}`" for name in segment.steps),
                **options,
            )
        tasks[segment.task_id], task_ids[segment.task_id] = task, task.task_id
        by_step[step.name] = task
        task.set_upstream([tasks[name] for name in segment.needs + segment.follows])
    # Kept in the serialized DAG, so that the plan can be shown without importing the flow's file.
    embedded = {"flow": document(written), "plan": document(plan(shape))}
    first = next(task for task in tasks.values())
    first.doc_json = json.dumps(embedded, separators=(",", ":"))
