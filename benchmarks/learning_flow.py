"""A flow of three real text tests, for the benchmark of learning. Parameters choose its data."""

import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_flowopt import Flow, udf

WORD = re.compile(r"\w+")


@udf(pure=True)
def is_varied(text: str) -> bool:
    """The dearest, and it keeps nearly all."""
    shingles = {hashlib.md5(text[at : at + 8].encode()).digest() for at in range(len(text) - 8)}
    return len(shingles) > len(zlib.compress(text.encode())) / 2


@udf(pure=True)
def is_urgent(text: str) -> bool:
    return any(word.casefold()[::-1] == "tnegru" for word in WORD.findall(text * 4))


@udf(pure=True)
def is_billing(text: str) -> bool:
    return any(word.casefold()[::-1] == "eciovni" for word in WORD.findall(text * 4))


TESTS = {test.__name__: test for test in (is_varied, is_urgent, is_billing)}


def make_flow(
    order: Sequence[str] = tuple(TESTS),
    hints: Mapping[str, Mapping[str, float]] | None = None,
    **settings: Any,
) -> Flow:
    flow = Flow("learning", params={"source": "", "target": ""}, **settings)
    rows = flow.read("{{ params.source }}")
    for name in order:
        rows = rows.filter(TESTS[name]).hint(**(hints or {}).get(name, {}))
    rows.write("{{ params.target }}")
    return flow


dag = make_flow().to_dag()
