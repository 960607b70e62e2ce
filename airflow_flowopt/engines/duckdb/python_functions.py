"""Lets a query that runs whole call Python functions by name."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from airflow_flowopt.engines.duckdb.parsing import DuckDbParser
from airflow_flowopt.engines.duckdb.quoting import identifier
from airflow_flowopt.engines.duckdb.session import Session
from airflow_flowopt.model.function import Function
from airflow_flowopt.model.query_trees import (
    Tree,
    expression,
    faithful_tree,
    rewritten,
    subtrees,
)

Call = Callable[..., Any]
"""Takes a function, a column that lists its arguments' types, and the arguments as Arrow."""

_SHORT_CIRCUITS = {
    "CONJUNCTION_AND": "CASE WHEN a IS FALSE THEN false ELSE a AND b END",
    "CONJUNCTION_OR": "CASE WHEN a THEN true ELSE a OR b END",
}


@contextmanager
def defined(
    session: Session, functions: Sequence[tuple[str, Function]], call: Call, *, fenced: bool
) -> Iterator[None]:
    """Meanwhile, these names mean these functions, even where DuckDB has its own.

    DuckDB neither repeats nor moves a `fenced` call, but refuses one in TRY or behind an alias.
    """
    connection: Any = session.connection
    with ExitStack() as stack:
        for name, function in functions:
            hidden = f"#{name}"
            connection.create_function(
                hidden,
                _variadic(partial(call, function)),
                None,
                connection.sqltype(_result_type(function)),
                type="arrow",
                null_handling="special",
                side_effects=fenced,
            )
            stack.callback(connection.remove_function, hidden)
            parameters = [identifier(argument.parameter) for argument in function.arguments]
            types = f"[{', '.join(f'typeof({each})' for each in parameters)}]::VARCHAR[]"
            connection.execute(
                f"CREATE TEMP MACRO {identifier(name)}({', '.join(parameters)}) AS "
                f"{identifier(hidden)}({', '.join([types, *parameters])})"
            )
            stack.callback(connection.execute, f"DROP MACRO temp.main.{identifier(name)}")
        yield


def short_circuited(session: Session, query: str, names: Collection[str]) -> str:
    """The query with no call behind an AND or OR that is already decided.

    DuckDB stops early in a condition, but evaluates both sides in a select list.
    """
    parser = DuckDbParser(session)

    def has_call(value: object) -> bool:
        return any(tree.get("function_name", "").lower() in names for tree in subtrees(value))

    def lazy(tree: Tree) -> Tree | None:
        if tree.get("type") not in _SHORT_CIRCUITS or not has_call(tree["children"][1:]):
            return None
        *earlier, result = (rewritten(child, lazy) for child in tree["children"])
        for child in reversed(earlier):
            result = expression(parser, _SHORT_CIRCUITS[tree["type"]], a=child, b=result)
        return {**result, "alias": tree["alias"]}

    if (own := faithful_tree(parser, query)) is None:
        return query
    changed = False
    for tree in subtrees(own):
        for key in tree.keys() & {"select_list", "group_expressions", "modifiers"}:
            before, tree[key] = tree[key], [rewritten(part, lazy) for part in tree[key]]
            changed |= before != tree[key]
    return (parser.text(own) if changed else None) or query


def _variadic(call: Call) -> Call:
    """DuckDB reads how many arguments a function takes from its signature."""
    return lambda *columns: call(*columns)


def _result_type(function: Function) -> str:
    if not function.returns_record:
        return function.outputs[0].type
    return f"STRUCT({', '.join(f'{identifier(c.name)} {c.type}' for c in function.outputs)})"
