"""When a few inputs among many repeat, only an external function is spared them."""

import pytest

from airflow_flowopt import udf


@pytest.mark.parametrize(
    ("effect", "distinct", "repeats", "expected"),
    [
        ("pure", 20_000, 10, 20_010),
        ("pure", 20_000, 100, 20_000),
        ("pure", 10_000, 1, 10_000),
        ("external", 20_000, 10, 20_000),
    ],
)
def test_calls(here, monkeypatch, effect, distinct, repeats, expected):
    monkeypatch.setattr("airflow_flowopt.runtime.functions.rows.workers_pay", lambda *_: False)
    seen = []

    @udf(**({"pure": True} if effect == "pure" else {"external": True, "share_calls": True}))
    def negated(n: int) -> int:
        seen.append(n)
        return -n

    numbers = [*range(distinct), *range(repeats)]
    rows = here.table(here.flow(), n=numbers).derive(m=negated)
    assert here.result(rows) == [(n, -n) for n in numbers]
    assert len(seen) == expected
