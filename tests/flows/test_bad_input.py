"""Bad input names the step and the cause, and nothing is written."""

import re

import pytest

from airflow_flowopt import Flow, FlowError, udf


@udf(pure=True)
def length(txet: str) -> int:
    return len(txet)


def untyped(text):
    return text


@udf(pure=True)
def greet(text: str, k: int = 1) -> str:
    return text * k


@udf(pure=True, after=["filter_kk"])
def pinned(text: str) -> int:
    return 1


MISTAKES = {
    "filter": (
        lambda r: r.filter("txet = 'a'"),
        "Step 'filter_txet'.*no column 'txet'.*mean 'text'",
    ),
    "function": (lambda r: r.derive(n=length), "Step 'length'.*no column 'txet'.*mean 'text'"),
    "select": (lambda r: r.select("txet"), "Step 'select_txet'.*mean 'text'"),
    "dropped": (lambda r: r.drop("text").sort("text"), "Step 'sort_text'.*no column 'text'"),
    "key": (lambda r: r.join(r, on="kk"), "Step 'join_kk'.*mean 'k'"),
    "measure": (lambda r: r.aggregate(n="max(txet)"), "Step 'aggregate_n'.*mean 'text'"),
    "not a measure": (lambda r: r.aggregate(n="k"), "Step 'aggregate_n'.*GROUP BY"),
    "unique": (lambda r: r.check(unique="txet"), "Step 'check_txet'.*mean 'text'"),
    "clash": (lambda r: r.join(r, on="k"), "Step 'join_k'.*Both sides have 'text'.*suffix="),
    "twice": (lambda r: r.rename(K="text"), "'K' would be there twice"),
    "syntax": (lambda r: r.filter("k >").hint(name="broken"), "Step 'broken'.*Bad SQL.*k >"),
    "brackets": (lambda r: r.filter("k > 1) OR (true"), "paired brackets"),
    "quote": (lambda r: r.filter("text = 'a"), "Step 'filter'.*not closed"),
    "sql function": (lambda r: r.derive(n="lenght(text)"), '(?s)derive_n.*lenght.*mean "length"'),
    "sql types": (lambda r: r.derive(n="text + 1"), "Step 'derive_n'.*No function matches"),
    "statement": (lambda r: r.filter("{% if 1 %}k{% endif %}"), "Jinja statements"),
    "template": (lambda r: r.filter("k = {{ params.mni }}"), "Step 'filter_k'.*mean 'min'"),
    "untyped": (lambda r: r.derive(n=untyped), "'untyped'.*return type"),
    "not a test": (lambda r: r.filter(greet.bind(k=2)), "returns bool"),
    "default": (lambda r: r.derive(n=greet), "Step 'greet'.*Say which is meant"),
    "pin": (lambda r: r.filter("k > 0").derive(n=pinned), "Step 'pinned'.*mean 'filter_k'"),
    "ordinal": (lambda r: r.sort("2 desc"), "names no column"),
    "explode": (lambda r: r.explode("text"), "takes a list, but 'text' is VARCHAR"),
    "several": (lambda r: r.derive(n="COLUMNS(*)"), "gives several columns"),
    "siblings": (lambda r: r.derive(a="unnest([1])", b="unnest([2])"), "its own derive"),
    "aggregate": (lambda r: r.derive(n="sum(k)"), "belongs in aggregate"),
    "no type": (lambda r: r.derive(d="NULL").derive(y="year(d)"), "(?s)Step 'derive_y'.*types="),
    "constant key": (lambda r: r.sort("{{ params.min }}"), "names no column"),
    "option": (lambda r: r.options(execution_timeout="5m"), "is a timedelta"),
    "kept twice": (
        lambda r: r.limit(2).options(keep=True).limit(1).options(keep=True),
        "Two steps with keep=True",
    ),
    "lossy": (lambda r: r.derive(txet="'01'::BIT").derive(n=length), "Cast it to VARCHAR"),
    "how": (lambda r: r.join(r, on="k", how="lft"), "mean 'left'"),
    "constant": (lambda r: r.derive(n=1), "SQL text or a function"),
    "file": (lambda r: r.flow.read("inptu.parquet"), "Step 'read_inptu'.*mean.*input.parquet"),
    "cycle": (lambda r: r.limit(1) >> r, "cycle.*read_input >> limit >> read_input"),
    "other flow": (lambda r: r.union(Flow("other").read("x.csv")), "another flow"),
}


@pytest.mark.parametrize("as_written", [False, True])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_before_anything_is_written(here, mistake, as_written):
    make, message = MISTAKES[mistake]
    flow = here.flow(params={"min": 1})
    rows = here.table(flow, k=[1], text=["a"])
    rows.write("first.csv")
    with pytest.raises(FlowError, match=message) as failure:
        here.result(make(rows), as_written=as_written)
    assert re.search(r"\((test_bad_input|support)\.py:\d+\)", str(failure.value))
    assert {path.name for path in here.folder.rglob("*") if path.is_file()} == {"input.parquet"}


def test_a_flow_needs_an_output(here):
    flow = here.flow()
    flow.read("x.csv")
    with pytest.raises(FlowError, match="has no output"):
        flow.to_dag()


def test_a_function_that_raises_shows_the_row_and_the_authors_line(here):
    @udf(pure=True)
    def inverse(v: int) -> float:
        return 1 / v

    with pytest.raises(FlowError) as failure:
        here.result(here.table(here.flow(), id=[7, 8], v=[1, 0]).derive(w=inverse))
    for part in ("Step 'inverse'", "ZeroDivisionError", "in inverse: return 1 / v", "id=8, v=0"):
        assert part in str(failure.value)


def test_sql_that_raises_inside_a_merged_query_shows_its_step_and_row(here):
    rows = here.table(here.flow(), id=[7, 8], v=["1", "x"]).filter("id > 0").derive(n="v::INT")
    with pytest.raises(FlowError, match=r"(?s)Step 'derive_n'.*convert string 'x'.*Row: id=8"):
        here.result(rows.derive(m="n + 1").aggregate(by="id", most="max(m)"))


def test_a_source_that_changes_during_the_run_fails_it(here):
    flow = here.flow()
    rows = here.table(flow, n=[1, 2])

    @udf(pure=True)
    def meddle(n: int) -> int:
        (here.folder / "input.parquet").touch()
        return n

    with pytest.raises(FlowError, match="changed while it was being read"):
        here.result(rows.derive(m=meddle))
    assert not (here.folder / "out.parquet").exists()
