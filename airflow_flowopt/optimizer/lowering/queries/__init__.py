"""`flow.sql` queries as nodes."""

from collections.abc import Callable

from airflow_flowopt.model import traits
from airflow_flowopt.model.flow import Step
from airflow_flowopt.model.graph import Columns, slot_of
from airflow_flowopt.model.operations import Query
from airflow_flowopt.model.sql import facts, names_its_columns
from airflow_flowopt.optimizer.lowering.builder import Builder, View

Primitives = Callable[[Step, list[View]], View]
"""Lowers any step over the given inputs."""


def lower_query(
    builder: Builder,
    step: Step,
    query: Query,
    inputs: list[View],
    primitives: Primitives,
    split: bool,
) -> View:
    found = facts(query.sql)
    kind = traits.WHOLE_TABLE.refine(
        "query", fixed="is a query that runs whole", repeatable=not found.unrepeatable
    )
    edges = [(view, _read_by(builder.known(view), query)) for view in inputs]
    node = builder.add(step, query, kind, edges, hints=step.hints)
    unknown = found.pivots or any(view.rest for view in inputs)
    if (schema := None if unknown else builder.typed(node)) is None:
        return View(node.name, (), node.name)
    writes = tuple((column.name, slot_of(column.name, node.name)) for column in schema)
    builder.declare(builder.amend(node, writes=writes), schema)
    return View(node.name, writes)


def _read_by(columns: Columns, query: Query) -> Columns:
    if not names_its_columns(query.sql):
        return columns
    mentions = facts(query.sql).mentions
    return tuple(pair for pair in columns if pair[0].lower() in mentions) or columns[:1]
