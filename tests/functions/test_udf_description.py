from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NotRequired, TypedDict

import pytest

from airflow_flowopt import FlowError, constant, param, resource, udf
from airflow_flowopt.authoring.udf import describe
from airflow_flowopt.model.function import Argument
from airflow_flowopt.model.schema import Column
from tests.functions.support import SECRET, FakeHost, numbers, run

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


@udf(pure=True)
def scaled(x: int, factor: int = 2) -> int:
    """Multiplies."""
    return x * factor


def test_it_stays_an_ordinary_function():
    assert (scaled(3), scaled.__name__, scaled.__doc__) == (6, "scaled", "Multiplies.")
    assert scaled.bind(factor=5)(3) == 15
    assert scaled.bind(factor=5)(3, 7) == 21


def test_describing_imports_no_engine():
    program = """
from __future__ import annotations
import sys
from airflow_flowopt.authoring.udf import describe, udf
@udf(pure=True)
def f(x: pd.Series) -> pd.Series[float]: ...
assert describe(f, "row")[0].outputs[0].type == "DOUBLE"
assert not {"pyarrow", "pandas", "duckdb", "airflow", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pure": True, "external": True}, "not both"),
        ({"pure": True, "max_calls": 3}, "needs external=True"),
        ({"max_rejects": 3}, "needs on_error"),
        ({"on_error": "skip"}, '"fail", "null" or "reject"'),
        ({"selectivity": 2}, "from 0 to 1"),
        ({"retries": -1}, "0 or more"),
        ({"timeout": 0}, "above 0"),
        ({"cost": float("nan")}, "a number"),
        ({"after": [1]}, "step names"),
        ({"puer": True}, "Did you mean 'pure'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(FlowError, match=message):
        udf(**options)


def untyped(x): ...
def returns_set(x) -> set[int]: ...
def bare_list(x) -> list: ...
def two_types(x) -> int | str: ...
def starred(*xs) -> int: ...
def mixed(x: pd.Series, y: int) -> pd.Series: ...
def misspelt(x) -> Annotated[float, "DUBBLE"]: ...
def yielding(rows):
    yield rows


@pytest.mark.parametrize(
    ("function", "role", "message"),
    [
        (untyped, "row", r"'untyped' \(test_udf_description.py:\d+\) has no return type"),
        (returns_set, "row", "not a type that a column can have"),
        (bare_list, "row", "does not say what it holds"),
        (two_types, "row", "more than one type"),
        (starred, "row", r"takes \*xs"),
        (mixed, "row", "'y' as a single value"),
        (misspelt, "row", "'DUBBLE' is not a DuckDB type"),
        (untyped, "table", "pandas DataFrame or an Arrow Table"),
        (untyped, "source", "nothing feeds 'x'"),
        (yielding, "sink", "only a source"),
        (udf(pure=True)(untyped), "sink", "cannot be pure"),
        (udf(on_error="null")(untyped), "sink", "`on_error=` does not apply"),
        (3, "row", "Expected a function"),
    ],
)
def test_bad_functions(function, role, message):
    with pytest.raises(FlowError, match=message):
        describe(function, role)


def test_batch_annotations():
    def generic(x: pd.Series) -> pd.Series[float]: ...
    def spelt(x: pd.Series) -> Annotated[pd.Series, "DOUBLE"]: ...
    def arrow(x: pa.Array) -> Annotated[pa.Array, float]: ...
    def listed(x: pa.ChunkedArray) -> list[float]: ...
    def bare(x: pa.Array) -> pa.Array: ...

    for function in (generic, spelt, arrow, listed, udf(returns=float)(bare)):
        described, _ = describe(function, "row")
        assert (described.batched, described.outputs) == (True, (Column("value", "DOUBLE"),))
    assert describe(bare, "row")[0].outputs == (Column("value", ""),)


def test_local_records_under_postponed_annotations():
    @dataclass
    class Point:
        x: float

    class Row(TypedDict):
        id: int
        at: NotRequired[Point | None]

    def rows() -> Iterator[list[Row]]: ...

    described, implementation = describe(rows, "source")
    assert described.outputs == (Column("id", "BIGINT"), Column("at", 'STRUCT("x" DOUBLE)'))
    assert implementation.returns.optional == {"at"}


def test_other_callables():
    class Scale:
        def __call__(self, x: int) -> int:
            return x * 3

        @udf(pure=True)
        def method(self, x: int) -> int:
            return x * 4

    def by_position(factor: int, x: int, /, *, offset: int) -> int:
        return factor * x + offset

    assert run(Scale(), "SELECT 2").values == [6]
    assert run(Scale().method, "SELECT 2").values == [8]
    assert run(functools.partial(scaled, factor=5), "SELECT 2").values == [10]
    assert run(udf(by_position).bind(factor=10), "SELECT 2, 1").values == [21]
    assert describe(Scale(), "row")[0].effect == "unknown"
    assert describe(functools.partial(scaled, factor=5), "row")[0].effect == "pure"


def test_a_parameter_with_a_default_is_listed_until_it_is_bound():
    assert describe(scaled, "row")[0].defaults == ("factor",)
    for settled in (scaled.bind(factor=2), scaled.bind(factor="factor")):
        assert describe(settled, "row")[0].defaults == ()


def test_bindings():
    closed = []

    class Client:
        def __init__(self, connection):
            self.password = connection.password

        def close(self):
            closed.append(self)

    @udf
    def label(prefix, text: str, client, limit, day) -> str:
        return f"{prefix} {text} {client.password == SECRET} {limit + 1} {day}"

    bound = label.bind(
        prefix=constant("en"),
        text="body",
        client=resource(Client, "api"),
        limit=param("limit"),
        day="on {{ ds }}",
    )
    function, _ = describe(bound, "row")
    assert function.arguments == (Argument("text", "body"),)
    assert set(function.templates) == {"{{ params.limit }}", "on {{ ds }}"}
    host = FakeHost({"{{ params.limit }}": 4, "{{ ds }}": "2024-01-02"})
    assert run(bound, "VALUES ('a'), ('b')", host=host).values == [
        "en a True 5 on 2024-01-02",
        "en b True 5 on 2024-01-02",
    ]
    assert len(closed) == 1
    with pytest.raises(FlowError, match="Did you mean 'text'"):
        label.bind(txt="body")
    with pytest.raises(FlowError, match="Pass conn_id="):
        resource(Client)


def test_a_resource_that_fails_keeps_its_secret():
    def client(connection):
        raise ConnectionError(f"refused {connection.password}")

    with pytest.raises(FlowError, match=r"'factor' could not be built: .* refused \*\*\*"):
        run(scaled.bind(factor=resource(client, "api")), numbers(1))


def test_identity():
    def scale(factor):
        def apply(x: int) -> int:
            return x * factor

        return apply

    def identity(function):
        return describe(function, "row")[1].identity

    double = scale(2)
    assert identity(udf(pure=True)(double)) == identity(udf(pure=True)(double))
    assert identity(scaled.bind(factor=[1])) == identity(scaled.bind(factor=[1]))
    others = [double, scale(2), scale(3), udf(pure=True)(double), scaled, scaled.bind(x="y")]
    others += [scaled.bind(factor=value) for value in (1, 1.0, True, "1", constant("1"))]
    assert len(set(map(identity, others))) == len(others)
