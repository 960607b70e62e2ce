"""Source analysis proposes annotations that work, and is silent when unsure."""

import re
import runpy

import pytest

from airflow_flowopt import udf
from airflow_flowopt.authoring.suggestions import suggestions

HEAD = """
import math, random, re, time
import numpy as np, pandas as pd, pyarrow as pa, pyarrow.compute as pc
RATE, WORD, SEEN = 1.2, re.compile("a+"), {}
"""
DATA = {"k": ["a", "b", "a", None], "x": [1, 5, 3, 2]}


def defined(here, signature, body):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return runpy.run_path(here.file(f"{HEAD}def f{signature}:\n{lines}"))["f"]


def suggested(rows):
    return suggestions(rows.write("out.parquet").flow)


@pytest.mark.parametrize(
    ("body", "declaration"),
    [
        (
            "t = t.copy(); t['y'] = np.log(t.x) * RATE; t['k'] = t['k'].str.upper(); return t",
            'reads=["x", "k"], writes=["y", "k"], row_wise=True',
        ),
        (
            "big = t.x > 2; t['y'] = np.where(big, 1, 0); return t.assign(z=t.y + 1)",
            'reads=["x"], writes=["y", "z"], row_wise=True',
        ),
        (
            "return t.assign(y=t.x - t.groupby('k')['x'].transform('mean'))",
            'reads=["x", "k"], writes=["y"], per_group=["k"]',
        ),
        ("return t.assign(y=t.x - t.x.mean())", 'reads=["x"], writes=["y"]'),
        (
            "return t.assign(y=t.groupby('k')['x'].cumsum() / t.x.sum())",
            'reads=["k", "x"], writes=["y"]',
        ),
        (
            "return t.append_column('y', pc.add(t['x'], 1))",
            'reads=["x"], writes=["y"], row_wise=True',
        ),
    ],
)
def test_a_table_suggestion_gives_the_same_rows(here, body, declaration):
    function = defined(here, "(t: pa.Table)" if "pc." in body else "(t: pd.DataFrame)", body)
    rows = here.table(here.flow(), **DATA).apply(function)
    ((step, sentence),) = suggested(rows)
    assert (step, re.findall(r"@(udf.*)\.$", sentence)) == ("f", [f"udf(pure=True, {declaration})"])
    assert rows.draft.operation.function.effect == "unknown"
    here.run(rows.flow)
    expected = here.rows()

    annotated = eval(f"udf(pure=True, {declaration})", {"udf": udf})(function)
    rows = here.table(here.flow(), **DATA).apply(annotated)
    assert here.result(rows) == expected
    assert suggestions(rows.flow) == []


@pytest.mark.parametrize(
    "body",
    [
        "return t[t.x > 1]",
        "return t.sort_values('x').assign(y=t.x)",
        "return t.assign(y=t.x / len(t))",
        "return t.assign(y=t.x / t.size)",
        "return t.assign(y=t.sum(axis=1))",
        "return t.assign(y=t.x.map(SEEN))",
        "return t.assign(y=t.x + np.random.rand())",
        "print(t); return t.assign(y=t.x)",
        "u = t; u['z'] = 1; return t.assign(y=t.x)",
        "return t",
    ],
)
def test_unsure_of_a_table_function(here, body):
    function = defined(here, "(t: pd.DataFrame)", body)
    assert suggested(here.table(here.flow(), **DATA).apply(function)) == []


@pytest.mark.parametrize(
    ("body", "looks_pure"),
    [
        ("return math.sqrt(len(k.strip())) * RATE", True),
        (
            "found = WORD.search(k or ''); return sum(ord(c) for c in found[0]) if found else 0",
            True,
        ),
        ("return random.random()", False),
        ("return time.time()", False),
        ("return SEEN.get(k)", False),
        ("print(k); return 1", False),
        ("global RATE; RATE += 1; return RATE", False),
        ("import os; return os.getpid()", False),
        ("return hash(k)", False),
        ("return helper(k)", False),
    ],
)
def test_row_functions(here, body, looks_pure):
    rows = here.table(here.flow(), **DATA).derive(y=defined(here, "(k: str) -> float", body))
    sentence = "f looks pure. If it is, declare it: @udf(pure=True)."
    assert suggested(rows) == [("f", sentence)] * looks_pure
