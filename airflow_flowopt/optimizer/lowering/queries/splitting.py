"""Splits a query into primitive steps, and keeps them only if DuckDB agrees on their columns."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace

from airflow_flowopt.model import operations as op
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.flow import Step
from airflow_flowopt.model.query_trees import Parser
from airflow_flowopt.model.schema import Schema
from airflow_flowopt.model.sql import facts
from airflow_flowopt.optimizer.lowering.builder import Builder, View
from airflow_flowopt.optimizer.lowering.queries import relations as rel
from airflow_flowopt.optimizer.lowering.queries.chains import Parts, Primitives
from airflow_flowopt.optimizer.lowering.queries.emitting import Emitter
from airflow_flowopt.optimizer.lowering.queries.scopes import Reading
from airflow_flowopt.optimizer.lowering.queries.syntax import Syntax, Unsplittable
from airflow_flowopt.optimizer.lowering.queries.tables import Tables
from airflow_flowopt.optimizer.lowering.queries.values import Names, has_call
from airflow_flowopt.optimizer.lowering.queries.whole import read_by


def split_query(
    builder: Builder,
    step: Step,
    query: op.Query,
    inputs: Sequence[View],
    primitives: Primitives,
    parser: Parser,
    schema: Schema,
) -> View:
    """Raises `Unsplittable`, and adds nothing, unless the steps give this schema."""
    if "collate" in facts(query.sql).mentions:
        raise Unsplittable("a collation, which no stored column keeps")
    reading = Reading(Syntax(parser), Names(), dict(query.functions))
    parts = Parts(builder, step, primitives, reading)
    # An earlier stage hands on only what the whole query would read.
    views = (View(view.node, read_by(view.columns, query)) for view in inputs)

    def columns_of(whole: rel.Relation) -> list[str]:
        trial = replace(parts, reading=replace(reading, names=deepcopy(reading.names)), stored={})
        try:
            with undone(builder):
                return [name for name, _ in Emitter(trial).chain(whole).view.columns]
        except FlowError:
            return []

    with undone(builder) as unless_kept:
        try:
            tree = reading.syntax.query(query.sql)
            table = Tables(reading, columns_of).read(
                tree, dict(zip(query.tables, views, strict=True))
            )
            _require_parts(table)
            view = _ended(parts, table, schema)
        except (FlowError, RecursionError):
            raise Unsplittable("parts that do not stand by themselves") from None
        if [builder.types.get(slot) for _, slot in view.columns] != [c.type for c in schema]:
            raise Unsplittable("parts that would give other types by themselves")
        unless_kept.pop_all()
    return view


def undone(builder: Builder) -> ExitStack:
    """Forgets, on leaving, the nodes that were added meanwhile."""
    stack = ExitStack()
    stack.callback(vars(builder).update, nodes=dict(builder.nodes), types=dict(builder.types))
    return stack


def _require_parts(table: rel.Table) -> None:
    """A whole part over plain inputs gains nothing over the author's own text."""
    found = list(rel.upstream(table.rows))
    values = [field.value for field in table.fields]
    values += (value for each in found for value in rel.own_values(each))
    is_bare = all(isinstance(e, rel.Input | rel.Scan | rel.Project | rel.Whole) for e in found)
    if is_bare and not has_call(values):
        for whole in (each for each in found if isinstance(each, rel.Whole)):
            raise Unsplittable(whole.why)


def _ended(parts: Parts, table: rel.Table, schema: Schema) -> View:
    if len(table.fields) != len(schema):
        raise Unsplittable("parts that would give other columns by themselves")
    values = {column.name: field.value for column, field in zip(schema, table.fields, strict=True)}
    view = Emitter(parts).chain(rel.Project(table.rows, values)).view
    return parts.add(parts.step.name, op.Select(tuple(values)), view)
