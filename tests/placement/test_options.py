"""Equivalent functions and operators: which one runs, and what a policy refuses."""

import json
import time
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
import pytest

from airflow_flowopt import FlowError, one_of, option, udf
from airflow_flowopt.cli.main import main
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.serialization import from_json, to_json

CALLS = []


def service(name, **traits):
    def ask(n: int) -> int:
        CALLS.append(name)
        return n * 2

    return udf(external=True, name=name, concurrency=1, **traits)(ask)


def vendors(**premium):
    return one_of(
        option(service("basic", cost=1.0, price=0.001), reliability=0.9),
        option(service("premium", cost=0.1, price=0.01), **premium),
        name="double",
    )


@udf(pure=True)
def unchanged(rows: pa.Table) -> pa.Table:
    return rows


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()


def doubled(here, ways, **settings):
    return here.table(here.flow(**settings), n=list(range(10))).derive(m=ways)


@pytest.mark.parametrize(
    ("settings", "vendor"),
    [
        ({}, "premium"),
        ({"objective": "money"}, "basic"),
        ({"budget": 0.1}, "premium"),
        ({"budget": 0.099}, "basic"),
        ({"deadline": 60}, "basic"),
        ({"deadline": 5}, "premium"),
        ({"objective": "money", "reliability": 0.95}, "premium"),
        ({"disabled_rules": ["choose_options"]}, "basic"),
        ({"optimize": False}, "basic"),
    ],
)
def test_the_policy_decides_which_function_is_called(here, settings, vendor):
    assert here.result(doubled(here, vendors(), **settings)) == [(n, n * 2) for n in range(10)]
    assert Counter(CALLS) == Counter([vendor] * 10)


@pytest.mark.parametrize(
    ("settings", "nearest"),
    [
        ({"budget": 0.005}, r"a budget of \$0.01 \(.*double basic"),
        ({"budget": 0.005, "optimize": False}, r"a budget of \$0.01 "),
        ({"deadline": 1}, r"a deadline of 2.0\d* s \(.*double premium"),
        ({"reliability": 0.999}, r"a reliability of 0.99 "),
        ({"budget": 0.05, "deadline": 5}, r"a budget of \$0.1 .*, or else a deadline of 11"),
        ({"budget": 0.001, "deadline": 1}, r"a budget of \$0.01 and a deadline of 11"),
    ],
)
def test_a_policy_that_cannot_be_met_stops_the_run_before_any_call(here, settings, nearest):
    with pytest.raises(FlowError, match=f"The nearest that can be met is {nearest}"):
        here.result(doubled(here, vendors(reliability=0.99), **settings))
    assert not CALLS


def test_a_later_stage_has_only_what_the_earlier_left_of_the_budget(here):
    rows = doubled(here, service("first", price=0.01), budget=0.15).apply(unchanged)
    here.result(rows.derive(k=vendors()))
    assert Counter(CALLS) == Counter(["first"] * 10 + ["basic"] * 10)


def test_calls_beyond_the_budget_are_not_made_when_an_estimate_was_too_low(here):
    rows = here.table(here.flow(budget=0.15), n=list(range(10))).filter("n >= 0")
    rows = rows.hint(selectivity=0.1).derive(a=service("a", price=0.01))
    with pytest.raises(FlowError, match=r"10 calls for \$0.1, and \$0.05 is left of the budget"):
        here.result(rows.derive(b=service("b", price=0.01)))
    assert Counter(CALLS) == Counter(["a"] * 10)


def test_a_run_that_has_begun_goes_on_as_fast_as_it_can_past_its_deadline(here):
    @udf(pure=True)
    def hundredfold(rows: pa.Table) -> pa.Table:
        return pa.table({"n": range(100)})

    rows = here.table(here.flow(deadline=5), n=[1]).apply(hundredfold)
    assert len(here.result(rows.derive(m=vendors()))) == 100
    assert set(CALLS) == {"premium"}
    assert any("goes on, having begun" in line for line in here.log)


def test_a_retry_keeps_the_option_of_its_first_try(here):
    def unready(m: int) -> int:
        return int((here.folder / "ready").read_text())

    first, second = (doubled(here, vendors(), objective=goal) for goal in ("money", "elapsed"))
    with pytest.raises(FlowError):
        here.result(first.derive(k=unready), run_id="again")
    (here.folder / "ready").write_text("1")
    here.result(second.derive(k=unready), run_id="again")
    assert set(CALLS) == {"basic"}
    assert sum("takes basic" in line for line in here.log) == 2


def test_each_unmeasured_function_gets_a_run_and_then_the_faster_stays(here):
    @udf(pure=True)
    def slow(n: int) -> int:
        time.sleep(0.06)
        return n

    @udf(pure=True)
    def quick(n: int) -> int:
        return n

    rows = doubled(here, one_of(slow, quick, name="same"))
    rows.write("out.parquet")
    chosen = []
    for _ in range(3):
        chosen.append(here.explain(rows.flow)["choices"]["same"])
        local = here.run(rows.flow)
    assert chosen == ["slow", "quick", "quick"]
    learned = [v.name for m in local.history().knowledge().models.values() for v in m.variants]
    assert learned == ["duckdb:quick", "duckdb:slow"]


def test_an_option_that_has_only_failed_gives_way_in_the_next_run(here):
    @udf(pure=True, cost=1e-6)
    def broken(n: int) -> int:
        raise RuntimeError("no licence")

    @udf(pure=True, cost=1.0)
    def sound(n: int) -> int:
        return n

    rows = doubled(here, one_of(sound, broken))
    with pytest.raises(FlowError, match="no licence"):
        here.result(rows)
    here.run(rows.flow)
    assert len(here.rows()) == 10


def test_a_refusal_says_where_it_guessed_a_size(here):
    def numbers() -> Iterator[dict]:
        yield {"n": 1}

    with pytest.raises(FlowError, match="guesses 100,000 rows for 'numbers'"):
        here.result(here.flow(budget=1).source(numbers).derive(m=vendors()))


def test_a_degree_is_chosen_by_the_cost_of_splitting_and_is_handed_over(here):
    def spread(rows: pa.Table, nodes: int) -> pa.Table:
        return pa.table({"nodes": [nodes]})

    def degree(seconds):
        ways = option(spread, seconds=seconds, degrees=[1, 4, 64], degree_as="nodes")
        return here.result(here.table(here.flow(), n=[1]).apply(ways))[0][0]

    assert [degree(seconds) for seconds in (0.1, 5, 5000)] == [1, 4, 64]


def test_a_test_calls_no_option_of_a_stubbed_step(here):
    rows = doubled(here, vendors(), budget=0)
    rows.write("out.parquet")
    outputs = rows.flow.test({"read_input": {"n": [1]}}, stubs={"double": 7})
    assert outputs["write_out"].to_pylist() == [{"n": 1, "m": 7}]
    assert not CALLS


def test_options_and_policy_survive_json(here):
    rows = doubled(here, vendors(), budget=1, engines={"duckdb": None, "spark": "cluster"})
    rows.write("out.parquet")
    assert from_json(FlowSpec, to_json(rows.flow.spec())) == rows.flow.spec()


def plain(n: int) -> int: ...
def other_column(k: int) -> int: ...
def other_type(n: int) -> str: ...


@pytest.mark.parametrize(
    ("ways", "message"),
    [
        (lambda: one_of(plain, other_column), "differ in what they read"),
        (lambda: one_of(plain, other_type), "differ in what they return"),
        (lambda: one_of(plain, service("s")), "differ in their class"),
        (lambda: one_of(plain, plain), "Two options are called 'plain'"),
        (lambda: one_of(), "needs functions or operators"),
        (lambda: one_of("n + 1"), "takes a function or an operator"),
        (lambda: option(plain, degrees=[2]), "needs both degrees, and degree_as="),
        (lambda: option(plain, seconds={0: 1}, degree_as="n"), "whole numbers from 1"),
        (lambda: option(plain, seconds=-1), "time is a number of seconds"),
        (lambda: option(plain, secnds=1), "secnds"),
    ],
)
def test_options_that_cannot_stand_for_each_other_are_refused(here, ways, message):
    with pytest.raises(FlowError, match=message):
        doubled(here, ways())


OPERATORS = """
    import time
    from pathlib import Path
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow_flowopt import Flow, one_of, option

    def by_python(word):
        time.sleep(%(sleep)s)
        Path(__file__).with_name("ran").write_text("python " + word)

    flow = Flow("jobs", budget=%(budget)s)
    by_shell = option(
        BashOperator, name="shell", seconds=%(shell)s, dollars=1,
        bash_command=f"printf shell > {Path(__file__).with_name('ran')}",
    )
    own = option(by_python, seconds=%(python)s, dollars=0.5, word="here")
    flow.task(one_of(by_shell, own, name="job"))
    dag = flow.to_dag()
"""


def jobs(here, budget=None, shell=10, python=20, sleep=0):
    return here.file(OPERATORS % locals())


def test_a_choice_of_operators_is_made_when_the_dag_is_built(here, capsys):
    main(["run", jobs(here)])
    assert (here.folder / "ran").read_text() == "shell"
    main(["run", jobs(here), "--budget", "0.6"])
    assert (here.folder / "ran").read_text() == "python here"
    capsys.readouterr()
    main(["explain", jobs(here, budget=0.6), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["choices"] == {"job": "by_python"}
    assert [task["task_id"] for task in found["tasks"]] == ["job"]
    assert [(p["seconds"], p["dollars"]) for p in found["pareto"]] == [(10, 1), (20, 0.5)]


def test_operators_that_no_budget_buys_make_no_dag(here, capsys):
    with pytest.raises(SystemExit):
        main(["run", jobs(here, budget=0.4)])
    assert "a budget of $0.5 " in capsys.readouterr().err
    assert not (here.folder / "ran").exists()


def test_an_operator_that_fails_gives_way_once_that_is_locked(here):
    file = jobs(here, shell=30, sleep=-1)
    with pytest.raises(SystemExit):
        main(["run", file])
    main(["lock", file])
    main(["run", file])
    assert (here.folder / "ran").read_text() == "shell"


def test_measurements_change_an_operator_only_through_the_lock(here):
    file = jobs(here, shell=0.1, python=None, sleep=0.3)
    for _ in range(2):
        main(["run", file])
        assert (here.folder / "ran").read_text() == "python here"
    main(["lock", file])
    main(["run", file])
    assert (here.folder / "ran").read_text() == "shell"
