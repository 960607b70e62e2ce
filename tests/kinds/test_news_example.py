"""The news example against plain Python that knows how its pages are made."""

import html
import re
import runpy
from collections import defaultdict
from itertools import product
from pathlib import Path

import pyarrow.parquet as pq

EXAMPLES = Path(__file__).parents[2] / "dags_examples"


def mentions(pages, persons, companies, places):
    reports, urls = set(), defaultdict(list)
    for page in pages:
        report = page["url"].split("/")[3]
        if report not in reports and page["section"] == "business":
            text = html.unescape(" ".join(re.findall("<p>(.*?)</p>", page["html"])))
            for sentence in re.split(r"(?<!Dr)\. ", text):
                found = (
                    [n for n in names if n in sentence] for names in (persons, companies, places)
                )
                for key in product(*found):
                    urls[key].append(page["url"])
        reports.add(report)
    return sorted((*key, len(found), min(found)) for key, found in urls.items())


def test_news(here, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    news = runpy.run_path(str(EXAMPLES / "news.py"))
    params = {"folder": str(here.folder), "articles": 300}
    results = []
    for as_written in (False, True):
        here.run(news["flow"], as_written=as_written, params=params)
        (output,) = (here.folder / "mentions").glob("*.parquet")
        results.append(sorted(tuple(row.values()) for row in pq.read_table(output).to_pylist()))
        output.unlink()

    pages = pq.read_table(here.folder / "crawl_300.parquet").to_pylist()
    expected = mentions(pages, news["PERSONS"], news["COMPANIES"], news["PLACES"])
    assert len(expected) > 5
    assert results == [expected, expected]

    order = here.explain(news["flow"], params=params)["order"]
    moved = ["near_duplicates", "filter_section", "sentences", "has_words", "collapse_spaces"]
    assert [step for step in order if step in moved] == moved
