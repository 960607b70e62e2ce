"""Rows on which a function fails, and calls that cost money."""

import pytest

from airflow_flowopt import FlowError, udf


def number(**traits):
    @udf(**traits)
    def parsed(text: str) -> int:
        return int(text)

    return parsed


@pytest.fixture
def rows(here):
    return here.table(here.flow(), id=[1, 2, 3, 4], text=["1", "x", "y", "4"])


@pytest.mark.parametrize("effect", [{"pure": True}, {"external": True}, {}])
def test_rejects_are_those_of_the_written_flow_whatever_follows(here, rows, effect):
    parsed = rows.filter("id <> 3").derive(n=number(on_error="reject", **effect))
    parsed.rejects.write("rejects.parquet")
    assert here.both_ways(parsed.filter("id > 2")) == [(4, "4", 4)]
    here.run(rows.flow)
    reason = "ValueError: invalid literal for int() with base 10: 'x'"
    assert here.output("rejects").to_pylist() == [{"id": 2, "text": "x", "reason": reason}]


def test_null_takes_the_place_of_a_failed_value_and_the_log_says_so(here, rows):
    parsed = rows.derive(n=number(pure=True, on_error="null"))
    assert here.both_ways(parsed.select("n")) == [(1,), (None,), (None,), (4,)]
    assert any("2 rows failed, given NULL" in line for line in here.log)


@pytest.mark.parametrize(("most", "fails"), [(2, False), (1, True)])
def test_max_rejects_counts_rows_that_a_later_filter_drops(here, rows, most, fails):
    rows.write("sibling.parquet")
    kept = rows.derive(n=number(pure=True, on_error="reject", max_rejects=most)).filter("id = 1")
    if fails:
        with pytest.raises(FlowError, match="2 rows failed, and max_rejects is 1"):
            here.result(kept, as_written=True)
    else:
        assert here.result(kept) == [(1, "1", 1)]
    assert (here.folder / "sibling.parquet").exists() != fails


@pytest.mark.parametrize(("share", "expected"), [(False, ["a", "a", "b"]), (True, ["a", "b"])])
def test_equal_inputs_share_an_external_call_only_on_request(here, share, expected):
    calls = []

    @udf(external=True, share_calls=share)
    async def ask(text: str) -> str:
        calls.append(text)
        return text.upper()

    flow = here.flow()
    rows = here.table(flow, k=[1, 1, 2, 3], text=["a", "a", "b", "c"]).derive(answer=ask)
    joined = rows.join(here.table(flow, "twice", k=[1, 2, 2]), on="k").select("answer")
    assert sorted(here.result(joined)) == [("A",), ("A",), ("B",), ("B",)]
    assert sorted(calls) == expected


def test_a_run_that_would_exceed_max_calls_spends_nothing(here, rows):
    with pytest.raises(FlowError, match=r"take 4 calls, and max_calls is 3\. None was made"):
        here.result(rows.derive(n=number(external=True, max_calls=3)))


def test_estimates_price_the_calls(here, rows):
    asked = rows.derive(n=number(external=True, price=0.25))
    asked.filter("id > 2").hint(selectivity=0.5).write("out.parquet")
    found = here.explain(rows.flow)
    assert (found["written"]["estimate"]["dollars"], found["estimate"]["dollars"]) == (1.0, 0.5)
