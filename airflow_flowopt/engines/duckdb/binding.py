"""Has DuckDB check a node, and name its columns' types, before any row is read."""

import re
from collections.abc import Callable, Mapping

import duckdb

from airflow_flowopt.engines.duckdb.python_functions import defined
from airflow_flowopt.engines.duckdb.quoting import identifier
from airflow_flowopt.engines.duckdb.session import Session, cause_of
from airflow_flowopt.engines.duckdb.translation import Translation, listed
from airflow_flowopt.model import operations as op
from airflow_flowopt.model.errors import FlowError, UnknownColumn
from airflow_flowopt.model.function import Function
from airflow_flowopt.model.graph import Node, slots
from airflow_flowopt.model.schema import Schema

_UNKNOWN_COLUMN = re.compile(r'(?:Referenced (?:column|table)|a column named) "([^"]+)"')


def bind(
    session: Session, node: Node, types: Mapping[str, str], fill: Callable[[str], str]
) -> Schema:
    """The columns that the node writes."""
    inputs = [
        f"SELECT {listed(_nulls(slots(columns), types))} WHERE false" for columns in node.reads
    ]
    translation = Translation(node, inputs, slots(node.writes), fill)
    if isinstance(node.operation, op.Explode) and not _is_list(kind := types[node.reads[0][0][1]]):
        raise FlowError(f"explode() takes a list, but '{node.operation.column}' is {kind}.")
    try:
        if isinstance(node.operation, op.Query):
            with defined(session, node.operation.functions, _not_yet, fenced=False):
                return session.describe(translation.authors_query())
        if isinstance(node.operation, op.Check):
            return session.describe(translation.verdicts(with_rows=False))[:0]
        schema = {column.name: column for column in session.describe(translation.query())}
    except duckdb.Error as error:
        raise explained(error) from None
    return tuple(schema[slot] for slot in slots(node.writes))


def explained(error: duckdb.Error) -> FlowError:
    if isinstance(error, duckdb.BinderException) and (found := _UNKNOWN_COLUMN.search(str(error))):
        return UnknownColumn(found[1])
    return FlowError(cause_of(error))


def _not_yet(function: Function, *_: object) -> None:
    raise FlowError(f"{function.name} cannot give a value that is needed before any row is read.")


def _nulls(columns: tuple[str, ...], types: Mapping[str, str]) -> list[str]:
    return [f"NULL::{types[slot]} AS {identifier(slot)}" for slot in dict.fromkeys(columns)]


def _is_list(kind: str) -> bool:
    return kind.endswith("]") or kind == '"NULL"'
