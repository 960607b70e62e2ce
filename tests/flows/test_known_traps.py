"""Cases that similar systems got wrong."""

import itertools
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_flowopt import FlowError, udf


@udf(pure=True, cost=1e-2)
def is_digits(x: str) -> bool:
    return x.isdigit()


@udf(pure=True, cost=1e-7, selectivity=0.01)
def above_five(x: str) -> bool:
    return int(x) > 5


def guarded_by_function(rows, here):
    return rows.filter(is_digits)


def guarded_by_sql(rows, here):
    return rows.filter(r"regexp_full_match(x, '\d+')").hint(cost=1e-2)


def guarded_by_join(rows, here):
    return rows.join(here.table(rows.flow, "valid", x=["12", "3"]), on="x").hint(cost=1e-2)


GUARDS = [guarded_by_function, guarded_by_sql, guarded_by_join]
TESTS = [above_five, "CAST(x AS INT) > 5"]


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("test", TESTS, ids=["function", "cast"])
def test_a_step_that_moves_ahead_of_its_guard_does_not_raise(here, guard, test):
    flow = here.flow()
    first = guard(here.table(flow, x=["12", "n/a", "3"]), here).hint(name="guard")
    assert here.both_ways(first.filter(test).hint(name="test", selectivity=0.01)) == [("12",)]
    assert any(line.startswith("plan: test moved: runs ahead of 'guard'") for line in here.log)


@pytest.mark.parametrize("test", TESTS, ids=["function", "cast"])
def test_a_moved_step_raises_on_a_row_that_passes_its_guard(here, test):
    rows = here.table(here.flow(), x=["12", "n/a", "oops"]).filter("x <> 'n/a'").hint(cost=1e-2)
    with pytest.raises(FlowError, match=r"(?s)Step 'test'.*Row: x=\"oops\"") as failure:
        here.result(rows.filter(test).hint(name="test", selectivity=0.01))
    assert "n/a" not in str(failure.value)
    assert not (here.folder / "out.parquet").exists()


@pytest.mark.parametrize(("keep", "fails"), [("x <> 'n/a'", False), ("x <> '3'", True)])
def test_a_failed_key_is_not_lost_in_a_join_that_moved_with_it(here, keep, fails):
    @udf(pure=True, cost=1e-7)
    def number(x: str) -> int:
        return int(x)

    flow = here.flow()
    rows = here.table(flow, x=["12", "n/a", "3"]).filter(keep).hint(cost=1).derive(n=number)
    joined = rows.join(here.table(flow, "other", n=[12]), on="n").hint(selectivity=0.01)
    joined.write("out.parquet")
    assert here.explain(flow)["order"][-2] == "filter_x"
    if fails:
        with pytest.raises(FlowError, match="invalid literal"):
            here.run(flow)
    else:
        here.run(flow)
        assert here.rows() == [("12", 12)]


def test_duckdb_does_not_push_a_cast_through_the_join_that_guards_it(here):
    flow = here.flow()
    rows = here.table(flow, k=[1, 2], x=["12", "n/a"]).join(here.table(flow, "ok", k=[1, 3]), "k")
    flow.disabled_rules = ["order_steps"]
    assert here.both_ways(rows.filter("x::INT > 5")) == [(1, "12")]


def test_a_filter_on_a_replaced_key_stays_behind_the_aggregate(here):
    sums = here.table(here.flow(), g=["a", "b"], v=[1, 2]).aggregate(by="g", total="sum(v)")
    rows = here.both_ways(sums.derive(g="'x'").filter("g = 'x'"), ordered=False)
    assert rows == [("x", 1), ("x", 2)]


def test_a_filter_stays_behind_the_choice_of_the_latest_row(here):
    rows = here.table(here.flow(), id=[1, 1], state=["open", "closed"], t=[1, 2])
    assert here.both_ways(rows.distinct(on="id", order_by="t desc").filter("state = 'open'")) == []


def test_a_filter_on_the_right_of_a_left_join_drops_the_unmatched(here):
    flow = here.flow()
    left, right = here.table(flow, k=[1, 2]), here.table(flow, "right", k=[1, 2], v=[5, 0])
    assert here.both_ways(left.join(right, on="k", how="left").filter("v > 1")) == [(1, 5)]


def test_branches_see_one_uuid_and_two_steps_make_two(here):
    rows = here.table(here.flow(), n=list(range(50)))
    tagged = rows.derive(id="uuid()")
    back = tagged.derive(a="n + 1").join(tagged.derive(b="n + 2").drop("n"), on="id")
    other = rows.derive(id="uuid()").rename(other="id")
    counts = back.join(other, on="n").aggregate(rows="count(*)", same="count_if(id = other)")
    assert here.both_ways(counts) == [(50, 0)]


@pytest.mark.parametrize("workers", ["1", "2"])
def test_row_numbers_are_given_before_a_later_filter(here, workers, monkeypatch):
    monkeypatch.setenv("AIRFLOW__FLOWOPT__WORKERS", workers)
    counter = itertools.count(1)

    def next_number(x: str) -> int:
        return next(counter)

    rows = here.table(here.flow(), x=["b", "c", "a"]).sort("x")
    numbered = rows.derive(n="row_number() OVER ()").derive(m=next_number)
    assert here.result(numbered.filter("x = 'c'")) == [("c", 3, 3)]


@pytest.mark.parametrize(("pure", "expected"), [(True, 5), (False, 100)])
def test_only_a_pure_function_is_spared_rows(here, pure, expected):
    calls = []

    @udf(pure=pure)
    def costly(x: int) -> int:
        calls.append(x)
        return x * 2

    rows = here.table(here.flow(), x=list(range(100)), k=list(range(100)))
    assert here.result(rows.derive(y=costly).filter("k < 5")) == [(n, n, 2 * n) for n in range(5)]
    assert len(calls) == expected


def test_closures_of_one_function_are_not_merged(here):
    def scale(factor):
        @udf(pure=True)
        def scaled(x: int) -> int:
            return x * factor

        return scaled

    rows = here.table(here.flow(), x=[10])
    both = rows.derive(y=scale(2)).union(rows.derive(y=scale(3)))
    assert here.both_ways(both.derive(z=scale(4)), ordered=False) == [(10, 20, 40), (10, 30, 40)]


def test_a_check_sees_the_row_that_a_later_filter_drops(here):
    rows = here.table(here.flow(), v=[1, -1]).check("v > 0").filter("v > 0")
    with pytest.raises(FlowError, match=r"(?s)check_v.*fails on 1 of 2 rows.*v=-1"):
        here.result(rows)


def test_a_filter_that_drops_everything_leaves_an_empty_table_with_its_columns(here):
    @udf(pure=True)
    def half(v: int) -> float:
        return v / 2

    assert here.both_ways(here.table(here.flow(), v=[1]).derive(h=half).filter("v > 9")) == []
    assert here.output().schema == pa.schema({"v": pa.int64(), "h": pa.float64()})


def test_awkward_values_are_the_same_merged_and_staged(here):
    columns = {
        "d": [Decimal("12345678901234567.89"), None, None, None, None],
        "n": [9007199254740993, None, 0, 0, 0],
        "s": [None, "", "007", 'a"b', "a\nb"],
    }

    @udf(pure=True)
    def same(s: str | None) -> str | None:
        return s

    rows = here.table(here.flow(), **columns).derive(s=same).filter("true")
    assert here.both_ways(rows) == list(zip(*columns.values(), strict=True))


def test_a_sum_of_bigints_reaches_the_next_task_exactly(here):
    total = here.table(here.flow(), n=[9007199254740992, 1]).aggregate(total="sum(n)")
    shown = total.options(retries=1).derive(text="total::VARCHAR", kind="typeof(total)")
    assert here.both_ways(shown) == [(9007199254740993, "9007199254740993", "HUGEINT")]


@pytest.mark.parametrize("as_written", [False, True])
def test_a_check_on_a_side_branch_keeps_the_old_output(here, as_written):
    (here.folder / "out.csv").write_text("old")
    flow = here.flow()
    export = here.table(flow, v=pa.array([], pa.int64()))
    export.write("out.csv")
    export.filter("v > 0").check("count(*) >= 20")
    with pytest.raises(FlowError, match="fails on this table of 0 rows"):
        here.run(flow, as_written=as_written)
    assert (here.folder / "out.csv").read_text() == "old"
    assert not list(here.folder.glob(".flowopt*"))


def test_an_external_function_never_sees_a_row_without_consent(here):
    seen = []

    @udf(pure=True, cost=1.0, selectivity=0.9)
    def consents(consent: bool) -> bool:
        return consent

    @udf(external=True, cost=1e-9, selectivity=0.001)
    def flagged(who: int) -> bool:
        seen.append(who)
        return who == 3

    rows = here.table(here.flow(), who=[1, 2, 3], consent=[True, False, True])
    assert here.result(rows.filter(consents).filter(flagged)) == [(3, True)]
    assert sorted(seen) == [1, 3]


def test_now_has_one_value_in_all_tasks_of_a_run(here):
    rows = here.table(here.flow(), n=[1]).derive(a="now()").derive(b="current_timestamp")
    rows = rows.derive(same="a = b AND current_date = a::DATE", zone="strftime(a, '%z')")
    before = datetime.now(UTC)
    ((moment, same, zone),) = here.result(rows.select("a", "same", "zone"), as_written=True)
    assert (same, zone) == (True, "+00")
    assert before <= moment <= datetime.now(UTC)


def test_order_survives_long_lists_workers_and_repeated_inputs(here):
    @udf(pure=True)
    def label(k: int) -> str:
        return f"k{k}"

    count = 600_000
    flow = here.flow()
    numbers = pa.array(range(count))
    rows = here.table(flow, n=numbers, k=[n % 20 for n in range(count)])
    rows = rows.derive(label=label).filter("k + 0 IN (1, 3, 5, 7, 9, 11, 13, 15, 17, 19)")
    rows.select("n", "label").write("out.parquet")
    here.run(flow)
    assert here.output().to_pydict() == {
        "n": list(range(1, count, 2)),
        "label": [f"k{n % 20}" for n in range(1, count, 2)],
    }


def test_columns_come_in_their_written_order_under_any_plan(here):
    rows = here.table(here.flow(), x=[1], g=["a"]).rename(z="x")
    assert here.both_ways(rows.derive(u="concat_ws('|', *COLUMNS(*))").select("u")) == [("1|a",)]


def test_a_check_of_several_columns_holds_for_each(here):
    rows = here.table(here.flow(), x=[1, 2], y=[1, -1])
    with pytest.raises(FlowError, match=r"(?s)fails on 1 of 2 rows.*y=-1"):
        here.result(rows.check("COLUMNS(*) > 0"))


def test_any_keeps_the_order_of_a_file(here):
    count = 600_000
    table = pa.table({"n": range(count), "g": [n % 5 for n in range(count)]})
    pq.write_table(table, here.folder / "in.parquet", row_group_size=20_000)
    flow = here.flow()
    flow.read("in.parquet").filter("g = ANY([1, 2, 3])").write("out.parquet")
    here.run(flow)
    assert here.output()["n"].to_pylist() == [n for n in range(count) if n % 5 in (1, 2, 3)]


READS_OF_A_WRITE = {
    "a folder with a dot": ("d.v1/{{ ds }}.csv", lambda rows: rows.flow.read("d.v1")),
    "a pattern for such folders": ("d.v1/new.csv", lambda rows: rows.flow.read("*.v1")),
    "a subquery": ("d.v1/new.csv", lambda rows: rows.filter("n IN (FROM 'd.v1/*.csv')")),
}


@pytest.mark.parametrize("case", READS_OF_A_WRITE)
def test_a_later_read_sees_a_write_however_it_names_the_file(here, case):
    (here.folder / "d.v1").mkdir()
    path, read = READS_OF_A_WRITE[case]
    rows = here.table(here.flow(), n=[7])
    rows.write(path)
    assert here.result(read(rows)) == [(7,)]


def test_a_write_and_a_later_read_through_a_link_are_not_silently_swapped(here):
    flow = here.flow()
    here.table(flow, n=[1]).derive(n="n + 1").write("input.parquet")
    (here.folder / "latest.parquet").symlink_to("input.parquet")
    with pytest.raises(FlowError, match="'read_latest' reads this very file by another path"):
        here.result(flow.read("latest.parquet"))
    assert here.rows("input") == [(1,)]


def test_a_split_query_does_not_fail_where_duckdb_never_gets_to_the_row(here):
    @udf(pure=True)
    def same(s: str) -> str:
        return s

    flow = here.flow()
    texts, none = here.table(flow, s=["x"], k=[1]).derive(s=same), here.table(flow, "none", k=[1])
    query = (
        "SELECT same(n::VARCHAR) FROM (SELECT s::INT AS n, k FROM texts ORDER BY n LIMIT 5) "
        "JOIN none USING (k) WHERE false"
    )
    assert here.both_ways(flow.sql(query, texts=texts, none=none, same=same)) == []


@pytest.mark.parametrize("in_next_task", [False, True])
@pytest.mark.parametrize("last", ["UTC", "Nowhere"])
def test_a_guard_holds_for_an_error_that_try_lets_through(here, last, in_next_task):
    @udf(pure=True)
    def is_known(zone: str) -> bool:
        return zone != "Nope"

    rows = here.table(here.flow(), zone=["Nope", "Asia/Tokyo", "Nope", last]).filter(is_known)
    rows = rows.options(retries=int(in_next_task) or None)
    rows = rows.filter("hour(timezone(zone, TIMESTAMPTZ '2026-01-01')) > 5")
    if last == "UTC":
        assert here.both_ways(rows) == [("Asia/Tokyo",)]
    else:
        with pytest.raises(FlowError, match=r"(?s)Step 'filter_zone'.*Row: zone=\"Nowhere\""):
            here.result(rows)
