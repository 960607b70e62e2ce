"""Optimizes a flow, and only then builds Airflow's tasks from its shape."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import DAG, TaskGroup

from airflow_flowopt.authoring.flow import Flow
from airflow_flowopt.authoring.tasks import add_tasks
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.operators import settings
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
        add_tasks(flow, written, names, program)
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
        add_tasks(flow, written, names, program)
    return group


def _program(flow: Flow, written: FlowSpec, as_written: bool) -> Program:
    optimize = flow.optimize and not as_written and settings.optimizes()
    shape = shape_of(written, optimize, [*flow.disabled_rules, *settings.disabled_rules()])
    return Program(shape, dict(flow.implementations), flow.base)
