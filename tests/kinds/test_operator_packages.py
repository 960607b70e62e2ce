"""The shipped operators, and every trait that their kinds claim."""

import itertools
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from airflow_flowopt import FlowError, udf
from airflow_flowopt.authoring.udf import Udf
from airflow_flowopt.packages import cleansing, libraries, text, web

KINDS = {
    function: function._declaration.kind
    for package in (cleansing, text, web)
    for function in vars(package).values()
    if isinstance(function, Udf) and function._declaration.kind
}
# Spaces, combining marks and letters whose case or composition is unusual.
TRICKY = " \t\n\x1c\x85\xa0\u2000\u2001\u3000\u0301\u0308\u0345\u1100\u1161aAßİǰΣςᾳÅ\u212bﬁ"
TEXTS = st.none() | st.text(st.sampled_from(TRICKY) | st.characters(), max_size=12)
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("function", [f for f, kind in KINDS.items() if kind.absorbs_repeat])
@quick
@given(TEXTS)
@example("".join(map(chr, range(0x20000))))
def test_what_absorbs_a_repeat(function, value):
    assert function(function(value)) == function(value)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (f, g)
        for f, g in itertools.permutations(KINDS, 2)
        if {*KINDS[f].commutes} & {*KINDS[g].kinds}
    ],
)
@quick
@given(TEXTS, st.integers(0, 4))
def test_what_commutes(first, second, value, count):
    if first is cleansing.has_words:
        assert first(second(value), count) == first(value, count)
    else:
        assert first(second(value)) == second(first(value))


def test_what_is_not_claimed_is_not_true():
    assert web.plain_text(web.plain_text("&lt;b&gt;x")) != web.plain_text("&lt;b&gt;x")
    fold, compose = cleansing.fold_case, cleansing.compose_unicode
    assert fold(compose("ǰ")) != compose(fold("ǰ"))


def test_markup(here):
    page = (
        "<title>T</title><h1>Tea &amp; <b>c</b>ake</h1><script>a < b</script>"
        "<p>One\ntwo<br>three<!-- x --><table><tr><td>4<td>5</table>"
    )
    rows = here.table(here.flow(), html=[page, "", None]).remove_markup()
    assert here.result(rows) == [("Tea & cake\n\nOne two three\n\n4 5",), ("",), (None,)]


def test_sentences_tokens_and_entities(here):
    story = "Dr. Jekyll paid 3.50 at Treasure Island's inn. Ahab met Ahabs, and Ahab left."
    names = {
        "Ahab": "captain",
        "Dr. Jekyll": "doctor",
        "Treasure": "gold",
        "Treasure Island": "isle",
    }
    rows = here.table(here.flow(), text=[story, " ", None]).split_sentences().split_tokens()
    assert here.result(rows.find_entities(names, into="found").select("tokens", "found")) == [
        ("Dr|.|Jekyll|paid|3.50|at|Treasure|Island|'s|inn|.".split("|"), ["doctor", "isle"]),  # noqa: SIM905
        (["Ahab", "met", "Ahabs", ",", "and", "Ahab", "left", "."], ["captain"]),
    ]


def test_entities_need_tokens_and_names(here):
    rows = here.table(here.flow(), tokens=[["a"]])
    with pytest.raises(FlowError, match="a list of names"):
        rows.find_entities("Ahab", into="found")
    with pytest.raises(FlowError, match="kind 'token splitter' before it"):
        here.result(rows.find_entities(["Ahab"], into="found"))


def test_near_duplicates_go_before_costly_work(here):
    def words(start):
        return " ".join(f"w{n}" for n in range(start, start + 20))

    seen = []

    @udf(pure=True, cost=0.1)
    def costly(n: int) -> int:
        seen.append(n)
        return -n

    # Of 18 runs of three words, a shift by 2 leaves 16 of 20 in common, and one by 3, 15 of 21.
    texts = [words(0), words(2), words(3), words(0).upper(), None, None, "", "hi", "Hi!"]
    rows = here.table(here.flow(), n=range(9), text=texts).derive(m=costly).drop_near_duplicates()
    kept = [0, 2, 4, 5, 6, 7]
    assert here.result(rows) == [(n, texts[n], -n) for n in kept]
    assert sorted(seen) == kept


@pytest.mark.parametrize("texts", [[], [None]])
def test_near_duplicates_of_nothing(here, texts):
    import pyarrow as pa

    rows = here.table(here.flow(), text=pa.array(texts, pa.string())).drop_near_duplicates()
    assert here.result(rows) == [(each,) for each in texts]


def test_a_missing_library_names_its_extra(here, monkeypatch):
    libraries.library.cache_clear()
    monkeypatch.setitem(sys.modules, "selectolax.lexbor", None)
    with pytest.raises(FlowError, match=r"pip install 'airflow-flowopt\[web\]'"):
        here.result(here.table(here.flow(), html=["a"]).remove_markup())


def test_writing_a_flow_imports_no_library():
    code = (
        "import sys, airflow_flowopt as a;"
        "a.Flow('f').read('x.csv').remove_markup(into='text').drop_near_duplicates()"
        ".split_sentences().split_tokens().find_entities(['a'], into='b')"
        ".write('y.csv').flow.spec();"
        "print({'numpy', 'selectolax', 'sentencex', 'regex', 'pandas'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@quick
@given(st.text("aesZ09_.,:;'\"- \t\n\r\x1c", max_size=12))
def test_ascii_text_has_the_tokens_that_unicode_gives_it(value):
    assert text.tokens(f"{value} é") == [*text.tokens(value), "é"]


def test_a_null_among_the_tokens_matches_nothing_and_parts_its_neighbours():
    assert text.Dictionary({"Moby Dick": "whale", "Ahab": "Ahab"}).find(
        ["Moby", None, "Dick", "Ahab"]
    ) == ["Ahab"]
