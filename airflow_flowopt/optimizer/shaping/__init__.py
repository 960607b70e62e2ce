"""Decides a flow's Airflow tasks, from its file and the settings alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from airflow_flowopt.model.errors import FlowError, suggest
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.plan import Decision, Shape
from airflow_flowopt.optimizer.lowering import SPLIT_CONDITIONS, SPLIT_QUERIES
from airflow_flowopt.optimizer.rules import RULES
from airflow_flowopt.optimizer.shaping.merge_steps import merge_steps, one_task_a_step
from airflow_flowopt.optimizer.shaping.order_tasks import order_tasks
from airflow_flowopt.optimizer.shaping.remove_dead_steps import remove_dead_steps
from airflow_flowopt.optimizer.shaping.remove_duplicates import remove_duplicates
from airflow_flowopt.optimizer.tuning import FOLLOW_DRIFT, RETUNE, SAMPLE

StepRule = Callable[[FlowSpec, list[Decision]], FlowSpec]

STEP_RULES: tuple[StepRule, ...] = (remove_dead_steps, remove_duplicates, order_tasks)
RULE_NAMES = (
    *(rule.__name__ for rule in (*STEP_RULES, merge_steps)),
    SPLIT_CONDITIONS,
    SPLIT_QUERIES,
    *(rule.__name__ for rule in RULES),
    RETUNE,
    SAMPLE,
    FOLLOW_DRIFT,
)


def shape_of(flow: FlowSpec, optimize: bool = True, disabled_rules: Sequence[str] = ()) -> Shape:
    for name in disabled_rules:
        if name not in RULE_NAMES:
            raise FlowError(f"There is no rule '{name}' to turn off.{suggest(name, RULE_NAMES)}")
    shape = Shape(flow, (), optimize, tuple(sorted(set(disabled_rules))))
    decisions: list[Decision] = []
    for rule in STEP_RULES:
        if shape.applies(rule.__name__):
            flow = rule(flow, decisions)
    merges = shape.applies(merge_steps.__name__)
    segments = merge_steps(flow, decisions) if merges else one_task_a_step(flow)
    return replace(shape, flow=flow, segments=segments, decisions=tuple(decisions))
