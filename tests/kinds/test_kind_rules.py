"""What a kind lets the optimizer do, and where it must not."""

import ast
import re
from pathlib import Path

import pytest

import airflow_flowopt
from airflow_flowopt import FlowError, kinds, udf
from airflow_flowopt.model import traits
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.serialization import from_json, to_json

TRIMMER = kinds.NORMALIZER.refine("trimmer")
TEXTS = ["  Ab ", "cD", " ", "  Ab ", " xyz"]


@udf(kind=TRIMMER.refine("space trimmer"), cost=0.01)
def trim(text: str) -> str:
    return text.strip()


@udf(kind=kinds.NORMALIZER.refine("lowerer", commutes=[TRIMMER]))
def lower(text: str) -> str:
    return text.lower()


@udf(kind=kinds.MAP.refine("padder"))
def pad(text: str) -> str:
    return f" {text}"


@udf(kind=TRIMMER)
def trim_x(text: str) -> str:
    return text.strip("x")


@udf(kind=kinds.MAP.refine("negation", commutes="negation"))
def negate(flag: bool) -> bool:
    return not flag


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def is_short(text: str) -> bool:
    return len(text) < 3


LETTER_TEST = kinds.MAP.refine("letter test", commutes=["space trimmer", "lowerer"])
lettered = udf(has_letters, kind=LETTER_TEST)


def fired(here, flow, rule):
    return {each["step"] for each in here.explain(flow)["decisions"] if each["rule"] == rule}


def chained(here, *functions):
    rows, expected = here.table(here.flow(), text=TEXTS), TEXTS
    for function in functions:
        rows, expected = rows.derive(text=function), list(map(function, expected))
    return rows, expected


@pytest.mark.parametrize(
    ("functions", "absorbed"),
    [
        pytest.param([trim, trim], {"trim_2"}, id="a repeat"),
        pytest.param([trim, trim, trim], {"trim_2", "trim_3"}, id="two repeats"),
        pytest.param([trim, lower, trim, lower], {"trim_2", "lower_2"}, id="past what commutes"),
        pytest.param([pad, pad], set(), id="not for a kind that does not absorb"),
        pytest.param([trim, pad, trim], set(), id="not past what does not commute"),
        pytest.param([trim, trim_x], set(), id="not for another function of its kind"),
    ],
)
def test_repeats(here, functions, absorbed):
    rows, expected = chained(here, *functions)
    assert here.result(rows) == [(text,) for text in expected]
    assert fired(here, rows.flow, "absorb_repeats") == absorbed


def test_a_repeat_stays_where_a_join_has_added_nulls(here):
    @udf(kind=kinds.NORMALIZER)
    def filled(text: str | None) -> str:
        return text or "?"

    flow = here.flow()
    right = here.table(flow, "right", k=[1], text=["a"]).derive(text=filled)
    rows = here.table(flow, k=[1, 2]).join(right, on="k", how="left").derive(text=filled)
    assert sorted(here.result(rows)) == [(1, "a"), (2, "?")]


def test_the_same_call_is_made_once(here):
    rows = here.table(here.flow(), text=TEXTS).derive(a=pad).filter("a <> '  '").derive(b=pad)
    assert here.result(rows.select("b")) == [(f" {text}",) for text in TEXTS if text != " "]
    assert fired(here, rows.flow, "absorb_repeats") == {"pad_2"}


@pytest.mark.parametrize(
    ("functions", "test", "fires"),
    [
        pytest.param([trim], lettered, True, id="past a kind that it names"),
        pytest.param([trim, lower], lettered, True, id="past several"),
        pytest.param(
            [trim], udf(has_letters, kind=LETTER_TEST.refine("own")), True, id="inherited"
        ),
        pytest.param([trim_x], lettered, False, id="not past the parent of one"),
        pytest.param([trim, trim_x], lettered, False, id="not past another on the way"),
        pytest.param([trim], udf(is_short, pure=True), False, id="not without a kind"),
        pytest.param([trim], udf(has_letters, kind=LETTER_TEST, after="trim"), False, id="pinned"),
        pytest.param(
            [trim],
            udf(has_letters, kind=LETTER_TEST.refine("careful", prerequisites=[TRIMMER])),
            False,
            id="not past a prerequisite",
        ),
    ],
)
def test_tests(here, functions, test, fires):
    rows, expected = chained(here, *functions)
    assert here.result(rows.filter(test)) == [(text,) for text in expected if test(text)]
    assert bool(fired(here, rows.flow, "commute_tests")) == fires
    order = here.explain(rows.flow)["order"]
    assert (order.index(test.__name__) < order.index(functions[0].__name__)) == fires


def test_maps_of_booleans_that_commute_are_no_tests(here):
    rows = here.table(here.flow(), flag=[True, False]).derive(flag=negate).derive(flag=negate)
    assert here.result(rows) == [(True,), (False,)]


@pytest.mark.parametrize("case", ["test", "call", "filter"])
def test_nothing_reaches_into_an_earlier_task(here, case):
    rows = here.table(here.flow(), n=range(5), text=TEXTS)
    rows = {
        "test": lambda: rows.derive(text=trim).options(keep=True).filter(lettered).select("n"),
        "call": lambda: rows.derive(a=pad).options(keep=True).derive(b=pad).select("b"),
        "filter": lambda: rows.filter("n > 2").options(keep=True).filter("n > 2").select("text"),
    }[case]()
    expected = {"test": [0, 1, 3, 4], "call": list(map(pad, TEXTS)), "filter": TEXTS[3:]}[case]
    assert here.result(rows) == [(value,) for value in expected]


@pytest.mark.parametrize("needs", [(), ("trimmer",)])
def test_a_step_stays_behind_its_prerequisite(here, needs):
    @udf(kind=kinds.MAP.refine("parity test", prerequisites=needs), cost=1e-6)
    def is_odd(n: int) -> bool:
        return n % 2 == 1

    rows = here.table(here.flow(), n=range(5), text=TEXTS).derive(text=trim).filter(is_odd)
    assert here.result(rows) == [(1, "cD"), (3, "Ab")]
    order = here.explain(rows.flow)["order"]
    assert (order.index("trim") < order.index("is_odd")) == bool(needs)


def test_a_missing_prerequisite_is_an_error(here):
    test = udf(has_letters, kind=kinds.MAP.refine("careful", prerequisites="trimmer"))
    flow = here.table(here.flow(), text=TEXTS).filter(test).write("out.parquet").flow
    with pytest.raises(FlowError, match="needs a step of the kind 'trimmer'"):
        flow.spec()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "map"}, "takes a kind of map"),
        ({"kind": traits.FILTER.refine("mine")}, "not the kind 'mine'"),
        ({"kind": kinds.MAP.refine("sort")}, "'sort' is a built-in kind"),
        ({"kind": traits.RESHAPE.refine("mine")}, "'reshape' is a built-in kind"),
        ({"kind": kinds.MAP.refine("mine", drops_rows=True)}, "sets drops_rows="),
        ({"kind": kinds.MAP.refine("mine", commutes=[1])}, "must list kinds"),
        ({"kind": kinds.MAP, "external": True}, "pure"),
        ({"kind": TRIMMER, "pure": False}, "pure"),
    ],
)
def test_bad_kinds(options, message):
    with pytest.raises(FlowError, match=message):
        udf(**options)


def test_a_kind_is_pure_and_survives_json(here):
    rows, _ = chained(here, lower, udf(kind=kinds.MAP)(trim))
    spec = rows.write("out.parquet").flow.spec()
    assert {step.operation.assignments[0].value.effect for step in spec.steps[1:3]} == {"pure"}
    assert from_json(FlowSpec, to_json(spec)) == spec


def test_every_built_in_kind_is_reserved():
    package = Path(airflow_flowopt.__file__).parent
    files = (path for path in package.rglob("*.py") if not {"packages", "kinds.py"} & {*path.parts})
    names = (re.findall(r'\.refine\(\s*("[^"]+")', path.read_text()) for path in files)
    assert {ast.literal_eval(name) for found in names for name in found} <= kinds.BUILT_IN
