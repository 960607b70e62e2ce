"""Optimizes a flow, and only then builds Airflow's tasks from its shape."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from airflow.sdk import DAG, TaskGroup

from airflow_flowopt.authoring.drafts import Draft
from airflow_flowopt.authoring.flow import Flow
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.operations import Task
from airflow_flowopt.model.serialization import document
from airflow_flowopt.operators import settings
from airflow_flowopt.operators.foreign import condition_hook
from airflow_flowopt.operators.segment import SegmentOperator
from airflow_flowopt.optimizer.planning import plan
from airflow_flowopt.optimizer.shaping import shape_of
from airflow_flowopt.runtime.program import Program

# What a flow inside another DAG needs of that DAG in order to run by itself.
_TEMPLATE_SETTINGS = (
    "params",
    "user_defined_macros",
    "user_defined_filters",
    "template_searchpath",
)


def build_dag(flow: Flow, *, as_written: bool = False) -> tuple[DAG, Program]:
    written, names = flow.assembled()
    program = _program(flow, written, as_written)
    try:
        dag = DAG(flow.id, **flow.dag_kwargs)
    except (TypeError, ValueError) as error:
        raise FlowError(f"The flow '{flow.id}' cannot be a DAG: {error}") from None
    dag.fileloc = flow.file
    with dag:
        _add_tasks(flow, written, names, program)
    return dag, program


def build_group(flow: Flow, group_id: str, group_kwargs: Mapping[str, Any]) -> TaskGroup:
    if extra := sorted(flow.dag_kwargs.keys() - {"default_args", *_TEMPLATE_SETTINGS}):
        raise FlowError(f"A task group has no {extra[0]}=. Set it on the DAG around the flow.")
    written, names = flow.assembled()
    program = _program(flow, written, as_written=False)
    defaults = {**flow.dag_kwargs.get("default_args", {}), **group_kwargs.get("default_args", {})}
    with TaskGroup(group_id, **{**group_kwargs, "default_args": defaults}) as group:
        dag = group.dag
        for name, value in dict(flow.dag_kwargs.get("params") or {}).items():
            if name not in dag.params:
                dag.params[name] = value
        flow.dag_kwargs.update({name: getattr(dag, name) for name in _TEMPLATE_SETTINGS})
        _add_tasks(flow, written, names, program)
    return group


def _program(flow: Flow, written: FlowSpec, as_written: bool) -> Program:
    optimize = flow.optimize and not as_written and settings.optimizes()
    shape = shape_of(written, optimize, [*flow.disabled_rules, *settings.disabled_rules()])
    return Program(shape, dict(flow.implementations), flow.base)


def _add_tasks(flow: Flow, written: FlowSpec, names: Mapping[Draft, str], program: Program) -> None:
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
