import enum
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import numpy as np
import pandas as pd
import pydantic
import pytest

from airflow_flowopt import udf
from tests.functions.support import as_text, numbers, run, stored

ID = "12345678-1234-5678-1234-567812345678"
Zoned = Annotated[datetime, "TIMESTAMPTZ"]


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int
    tags: list[str]


class PointDict(TypedDict):
    x: int
    tags: list[str]


class PointTuple(NamedTuple):
    x: int
    tags: list[str]


class PointModel(pydantic.BaseModel):
    x: int
    tags: list[str]


def returning(annotation, values, **options):
    return run(udf(returns=annotation, **options)(lambda x: values[x]), numbers(len(values)))


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize(
    ("annotation", "value", "sql"),
    [
        (bool, True, "true"),
        (bool, np.False_, "false"),
        (int, 2**63 - 1, "9223372036854775807::BIGINT"),
        (int | None, np.int32(4), "4::BIGINT"),
        (float, 2, "2::DOUBLE"),
        (float, float("nan"), "'nan'::DOUBLE"),
        (str, 'é"\n', "'é\"\n'"),
        (str, "", "''"),
        (bytes, b"\0a", r"'\x00a'::BLOB"),
        (date, date(1, 2, 3), "DATE '0001-02-03'"),
        (datetime, datetime(1969, 1, 2, 3, 4, 5, 6), "TIMESTAMP '1969-01-02 03:04:05.000006'"),
        (datetime, pd.Timestamp("2024-01-02"), "TIMESTAMP '2024-01-02'"),
        (
            Zoned,
            datetime(2024, 1, 2, 3, tzinfo=timezone(timedelta(hours=2))),
            "TIMESTAMPTZ '2024-01-02 01:00:00+00'",
        ),
        (time, time(1, 2, 3, 4), "TIME '01:02:03.000004'"),
        (timedelta, timedelta(days=400, microseconds=1), "INTERVAL '400 days 1 microsecond'"),
        (timedelta, timedelta(seconds=-1), "INTERVAL '-1 second'"),
        (Decimal, Decimal("-12345678901234567.89"), "(-12345678901234567.89)::DECIMAL(38,9)"),
        (Annotated[Decimal, "DECIMAL(18,2)"], Decimal("1.500"), "1.5::DECIMAL(18,2)"),
        (Annotated[int, "HUGEINT"], 2**127 - 1, f"{2**127 - 1}::HUGEINT"),
        (UUID, UUID(ID), f"'{ID}'::UUID"),
        (Literal["a", "b"], "b", "'b'"),
        (Colour, Colour.RED, "'red'"),
        (list[int], [1, None], "[1, NULL]::BIGINT[]"),
        (list[list[bool]], [[], None, [True]], "[[], NULL, [true]]"),
        (dict[str, float], {"a": 1.5, "b": None}, "MAP {'a': 1.5::DOUBLE, 'b': NULL}"),
        (list[Point], [Point(1, ["a"]), None], "[{'x': 1::BIGINT, 'tags': ['a']}, NULL]"),
        (dict, {"a": [1, "é"]}, """'{"a":[1,"é"]}'::JSON"""),
        (list[dict[str, Any]], [{"a": None}], """['{"a":null}'::JSON]"""),
        (Annotated[str, "JSON"], "[1, 2]", "'[1, 2]'::JSON"),
    ],
)
def test_results_reach_duckdb_exactly(annotation, value, sql, pure):
    result = returning(annotation, [None, value, None], pure=pure)
    assert result.errors == [None] * 3
    expected = as_text(f"SELECT unnest([NULL, {sql}, NULL])")
    assert stored(result.table, result.caller.output_types) == expected


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((int, value) for value in (1.5, True, "1", 2**63, 1e18, float("nan"))),
        *((float, value) for value in (True, "1", 2**53 + 1, 10**400, Decimal("0.1"))),
        (bool, 1),
        (str, b"a"),
        (str, "\ud800"),
        (bytes, "a"),
        (date, datetime(2024, 1, 2)),
        (datetime, date(2024, 1, 2)),
        (datetime, datetime(2024, 1, 2, tzinfo=UTC)),
        (datetime, pd.Timestamp(1)),
        (Zoned, datetime(2024, 1, 2)),
        (Annotated[Decimal, "DECIMAL(4,2)"], Decimal("1.005")),
        (Annotated[Decimal, "DECIMAL(4,2)"], Decimal("100")),
        (Decimal, 0.5),
        (Decimal, Decimal("NaN")),
        (Literal["a"], "b"),
        (Colour, "blue"),
        (list[str], "ab"),
        (list[int], [1.5]),
        (dict, {1: 2}),
        (dict, {"a": float("inf")}),
        (dict, [1]),
        (PointDict, {"x": 1}),
        (PointDict, {"x": 1, "tags": [], "y": 2}),
        (Point, Point("1", [])),
    ],
)
def test_a_misfit_fails_its_own_row(annotation, value, pure):
    result = returning(annotation, [None, value, None], pure=pure)
    assert result.values == [None] * 3
    assert [error and "does not fit" in error for error in result.errors] == [None, True, None]


@pytest.mark.parametrize("cls", [Point, PointDict, PointTuple, PointModel])
def test_a_record_gives_a_column_a_field(cls):
    result = returning(cls, [cls(x=1, tags=["a"]), None])
    assert result.table.select(["v0", "v1"]).to_pydict() == {"v0": [1, None], "v1": [["a"], None]}


@pytest.mark.parametrize(
    ("sql", "annotation", "expected"),
    [
        (f"{2**127 - 1}::HUGEINT", int, 2**127 - 1),
        (f"{2**128 - 1}::UHUGEINT", int, 2**128 - 1),
        ("1.50", Decimal, Decimal("1.50")),
        ("1.50", float, 1.5),
        ("'{\"a\": 1}'::JSON", dict, {"a": 1}),
        ("'{\"a\": 1}'::JSON", str, '{"a": 1}'),
        ("""'[{"x": 1, "tags": []}]'::JSON""", list[Point], [Point(1, [])]),
        ("MAP {'a': 1::HUGEINT}", dict, {"a": 1}),
        (f"['{ID}'::UUID]", list, [UUID(ID)]),
        ("INTERVAL '1 day 2 seconds'", timedelta, timedelta(days=1, seconds=2)),
        ("TIMESTAMPTZ '2024-01-02 03:00:00+02'", datetime, datetime(2024, 1, 2, 1, tzinfo=UTC)),
        ("{'x': 1, 'tags': ['a']}", dict, {"x": 1, "tags": ["a"]}),
        ("{'x': 1, 'tags': ['a']}", Point, Point(1, ["a"])),
        ("{'x': 1, 'tags': ['a']}", PointModel | None, PointModel(x=1, tags=["a"])),
        ("'red'::ENUM('red', 'a,)')", Colour, Colour.RED),
        ("[1, 2]::INTEGER[2]", list[int], [1, 2]),
    ],
)
def test_arguments_are_natural_values(sql, annotation, expected):
    seen = []

    def look(x: annotation) -> bool:
        seen.append(x)

    run(look, f"SELECT unnest([NULL, {sql}, {sql}, NULL])")
    assert list(map(repr, seen)) == list(map(repr, [None, expected, expected, None]))


def test_an_argument_that_python_cannot_hold_fails_its_own_row():
    @udf(pure=True)
    def year(day: date) -> int:
        return day.year

    result = run(year, "SELECT unnest(['2024-01-02', 'infinity', '2025-01-02']::DATE[])")
    assert result.values == [2024, None, 2025]
    assert result.errors[1].startswith("OverflowError")


def test_rows_do_not_import_pandas():
    program = """
import sys
from datetime import datetime
from tests.functions.support import run
def f(t: datetime, x: int) -> list[str]: return [str(t), str(1 / x)]
assert run(f, "SELECT now(), range FROM range(3)").errors[0]
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
