"""Another package adds an operator by an entry point, and it gets every rewrite."""

import sys
import textwrap

import pytest

from airflow_flowopt import FlowError

MODULE = """
    from airflow_flowopt import udf
    from airflow_flowopt.packages.cleansing import CASE_NORMALIZER

    seen = []

    @udf(kind=CASE_NORMALIZER.refine("shouter"), cost=0.01)
    def upper(text: str) -> str:
        seen.append(text)
        return text.upper()

    def shout(rows, column):
        return rows.derive(**{column: upper.bind(text=column)})
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, target):
        site = tmp_path / name
        (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[airflow_flowopt.operators]\nshout = {target}\n")
        (site / f"{name}.py").write_text(textwrap.dedent(MODULE))
        monkeypatch.syspath_prepend(site)

    yield install
    sys.modules.pop("loud", None)


def test_it_inherits_every_rewrite(here, install):
    from airflow_flowopt.packages.cleansing import collapse_spaces, has_words

    install("loud", "loud:shout")
    flow = here.flow()
    rows = (
        here.table(flow, k=[1, 1, 1, 2, 3], text=["a  b", "a  b", "c", "d e", "f g"])
        .shout("text")
        .derive(text=collapse_spaces)
        .shout("text")
        .filter(has_words.bind(at_least=2))
        .join(here.table(flow, "wanted", k=[1, 2]), on="k", how="semi")
        .filter("k <> 2")
    )
    assert here.result(rows) == [(1, "A B"), (1, "A B")]
    # One call: the repeat is absorbed, the test, join and filter go first, and equal rows share.
    assert sys.modules["loud"].seen == ["a  b"]


def test_two_packages_cannot_share_a_name(here, install):
    install("loud", "loud:shout")
    install("louder", "louder:shout")
    with pytest.raises(FlowError, match="loud:shout, louder:shout"):
        here.table(here.flow(), text=["a"]).shout("text")


def test_a_broken_entry_point_is_named(here, install):
    install("loud", "loud:gone")
    with pytest.raises(FlowError, match=r"'shout' \(loud:gone\) cannot be loaded"):
        here.table(here.flow(), text=["a"]).shout("text")


def test_a_misspelt_operator(here):
    with pytest.raises(AttributeError, match="Did you mean 'split_tokens'"):
        here.table(here.flow(), text=["a"]).split_token("text")
