"""Baseline C: one task, tuned by hand.

Every core removes markup and makes shingles in one pass. Only the business pages that are no copy
are split, again on every core, and only the sentences with a company's first word become tokens.
"""

import multiprocessing
import re
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Any

import news_shared as news
from airflow.sdk import DAG, task

PAGES_A_CALL = 512
HAS_COMPANY = re.compile("|".join(re.split(r"\W", name)[0] for name in news.NAMES["company"]))
_crawl: dict[str, Any] = {}
"""Workers are forked once this is filled, so no page is sent to them."""


def read_pages(start: int) -> tuple[list[Any], dict[int, str]]:
    """The shingles of some pages, and the texts of those that may count."""
    pages = _crawl["pages"].slice(start, PAGES_A_CALL)
    texts = list(map(news.plain_text, pages["html"].to_pylist()))
    sections = enumerate(pages["section"].to_pylist())
    business = {start + row: texts[row] for row, section in sections if section == "business"}
    return list(news.library("similar_texts").shingles(texts)), business


def mentions(text: str) -> list[tuple[str, ...]]:
    found: list[tuple[str, ...]] = []
    for sentence in filter(HAS_COMPANY.search, news.sentences(text)):
        if news.has_words(sentence):
            words = news.tokens(news.collapse_spaces(sentence))
            found += product(*(find(words) for find in FINDERS))
    return found


FINDERS = [news.finder(entity) for entity in news.KEYS]


@task
def tuned(params: Any = None) -> None:
    import polars as pl
    import pyarrow.parquet as pq
    import similar_texts

    files = news.Files.of(params)
    pages = _crawl["pages"] = pq.ParquetFile(files.crawl).read()
    texts: dict[int, str] = {}
    urls = defaultdict(list)
    # Not multiprocessing.Pool: it ends its workers by SIGTERM, which Airflow's handler swallows.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:

        def shingles() -> Any:
            for blocks, business in pool.map(read_pages, range(0, len(pages), PAGES_A_CALL)):
                texts.update(business)
                yield from blocks

        is_copy = similar_texts.like_earlier(shingles(), news.SIMILARITY)
        kept = [row for row in texts if not is_copy[row]]
        all_urls = pages["url"].to_pylist()
        by_page = pool.map(mentions, map(texts.get, kept), chunksize=200)
        for row, found in zip(kept, by_page, strict=True):
            for key in found:
                urls[key].append(all_urls[row])
    report = [(*key, len(found), min(found)) for key, found in urls.items()]
    columns = [*news.KEYS, "sentences", "first_url"]
    pl.DataFrame(report, columns, orient="row").write_parquet(files.report)


with DAG("news_hand_tuned"):
    tuned()
