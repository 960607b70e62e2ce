"""Python functions that a query calls."""

import sqlite3
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from airflow_flowopt import resource, udf
from airflow_flowopt.model.errors import FlowError

SEEN = []
WHOLE = {"disabled_rules": ["split_queries"]}
lifted_and_whole = pytest.mark.parametrize("settings", [{}, WHOLE], ids=["lifted", "whole"])


@pytest.fixture(autouse=True)
def _forget_calls():
    SEEN.clear()


def noted(n: int | None) -> int:
    SEEN.append(n)
    return 0 if n is None else 60 // n


part = udf(noted, pure=True, name="part")


@udf(pure=True)
def reverse(text: str) -> str:
    return "mine"


def numbers(here, query, settings=None, **functions):
    flow = here.flow(**settings or {})
    return flow.sql(
        query, t=here.table(flow, id=[1, 2, 3, 4, 5], n=[3, 0, None, 3, 20]), **functions
    )


@lifted_and_whole
def test_a_udf_is_found_in_the_authors_scope_unless_duckdb_has_the_name(here, settings):
    @udf(pure=True)
    def minus(a: int, b: int) -> int:
        return a - b

    flow = here.flow(**settings)
    rows = flow.sql("select part(n), MINUS(10, n), reverse('ab') from t", t=here.table(flow, n=[4]))
    assert here.result(rows) == [(15, 6, "ba")]
    assert here.output().column_names == ["part(n)", "minus(10, n)", "reverse('ab')"]


@lifted_and_whole
def test_a_keyword_wins_in_its_own_query_only(here, settings):
    rows = numbers(here, "select reverse('ab') a from t limit 1", settings, reverse=reverse)
    assert here.result(rows.derive(b="reverse('ab')")) == [("mine", "ba")]


@lifted_and_whole
@pytest.mark.parametrize(
    ("value", "expected", "reached"),
    [
        ("case when n > 0 then part(n) end", [20, None, None, 20, 3], {3, 20}),
        (
            "case when n = 0 then 1 when part(n) > 5 then 2 end",
            [2, 1, None, 2, None],
            {3, 20, None},
        ),
        ("coalesce(n, part(n))", [3, 0, 0, 3, 20], {None}),
        ("n <> 0 and part(n) > 5", [True, False, False, True, False], {3, 20, None}),
        ("n < 5 or part(n) > 5", [True, True, None, True, False], {20, None}),
    ],
)
def test_a_call_in_a_branch_gets_only_the_rows_that_reach_it(
    here, settings, value, expected, reached
):
    rows = here.result(numbers(here, f"select {value} as v from t", settings))
    assert [v for (v,) in rows] == expected
    assert set(SEEN) == reached


@lifted_and_whole
def test_an_error_names_the_function_the_row_and_the_line(here, settings):
    with pytest.raises(
        FlowError, match=r"(?s)part.*ZeroDivisionError.*60 // n.*Row: .*n=0"
    ) as error:
        here.result(numbers(here, "select part(n) from t", settings))
    assert "(test_calls_in_sql.py:" in str(error.value)


@dataclass
class Halves:
    low: int
    high: int


def halves(n: int | None) -> Halves | None:
    return None if n is None else Halves(n // 2, n - n // 2)


def doubled(n: pa.Array) -> pa.Array:
    return pc.multiply(n, 2)


def looked_up(n: int | None, db: sqlite3.Connection) -> int | None:
    return db.execute("select ? + 1", [n]).fetchone()[0]


def kinds(day: date, amount: Decimal, key: UUID, items: list[int]) -> list[str]:
    return [type(value).__name__ for value in (day, amount, key, items)]


def key_of(n: int) -> UUID:
    return UUID(int=n)


@lifted_and_whole
def test_every_form_of_function_works(here, settings):
    query = """select (halves(n)).high, halves(n) is null, doubled(n), lenient(n), looked_up(n),
        kinds(date '2024-01-02', 1.5, key_of(id), [id]), right(key_of(id)::text, 1)
        from t where id < 4"""
    rows = numbers(
        here,
        query,
        settings,
        **{f.__name__: udf(f, pure=True) for f in (halves, kinds, key_of)},
        doubled=udf(doubled, pure=True, returns=int, batch_size=2),
        lenient=udf(noted, pure=True, on_error="null"),
        looked_up=udf(looked_up, pure=True).bind(db=resource(lambda: sqlite3.connect(":memory:"))),
    )
    types = ["date", "Decimal", "UUID", "list"]
    assert here.result(rows) == [
        (2, False, 6, 20, 4, types, "1"),
        (0, False, 0, None, 1, types, "2"),
        (None, True, None, 0, None, types, "3"),
    ]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("function", [noted, udf(noted, external=True)], ids=["plain", "external"])
@pytest.mark.parametrize(
    ("query", "calls"),
    [
        ("select f(n) v from t where n > 0 order by v", [3, 3, 20]),
        ("select f(n), f(n) from t where id = 1", [3, 3]),
        ("select id from t where f(n) > 5 and n > 0", [3, 3, 20]),
        ("select f(n) from t order by id desc limit 2", [3, 20]),
        (
            "select case when n > 0 then case f(n) when 3 then 1 when 20 then 2 end end from t",
            [3, 3, 20],
        ),
        ("select f(n), count(*) from t where n > 0 group by f(n)", [3, 3, 20]),
        ("with c as (select f(id) v from t) from c a, c b where a.v in (from c)", [1, 2, 3, 4, 5]),
    ],
)
def test_a_function_that_is_not_pure_is_called_once_a_row(here, query, calls, function, optimize):
    here.result(numbers(here, query, {"optimize": optimize}, f=function))
    assert sorted(SEEN) == calls


def test_an_unannotated_function_is_spared_no_row(here):
    rows = numbers(here, "from (select id, f(id) v from t) where id = 2", f=noted)
    assert here.result(rows.filter("v > 0")) == [(2, 30)]
    assert SEEN == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("query", "function", "message"),
    [
        ("select (select f(n)) from t", noted, "not declared pure.*a subquery.*WITH called AS"),
        ("from t a join t b on f(a.id) = b.id", udf(noted, external=True), "external.*a join"),
        ("pivot (select f(id) v, n from t) on n using max(v)", noted, "not declared pure"),
        ("select f(n) from t", lambda n: n, "has no return type"),
        ("select f(n) from t", udf(noted, pure=True, on_error="reject"), "cannot drop its row"),
        ("select f(n, 1) from t", part, r"(?s)does not support the supplied arguments.*f\(n\)"),
    ],
)
def test_a_call_that_cannot_be_made_is_refused_before_any_is(here, query, function, message):
    with pytest.raises(FlowError, match=message):
        here.result(numbers(here, query, f=function))
    assert not SEEN
