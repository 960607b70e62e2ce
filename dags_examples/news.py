"""Who is in the business news, with which company, and where?

A crawl holds many near-copies of each agency report. Written in the order that one would tell it:
remove the markup and the copies, split sentences and tokens, find persons, places and companies,
and keep the business pages. The optimizer drops the other pages before any text is split, though
not before the copies are found, and learns to look for the rarest entities first. It is the
cross-domain example of Rheinländer et al., "Versatile optimization of UDF-heavy data flows with
Sofa".

    flowopt explain dags_examples/news.py
    flowopt run dags_examples/news.py --param articles=20000
"""

import tempfile
from pathlib import Path

from airflow_flowopt import Flow, param, udf
from airflow_flowopt.packages.cleansing import collapse_spaces, has_words

PERSONS = ["Captain Nemo", "Phileas Fogg", "Ebenezer Scrooge", "Jane Eyre", "Dr. Jekyll"]
PLACES = ["Lilliput", "Laputa", "Middlemarch", "Treasure Island", "Casterbridge"]
COMPANIES = ["Brobdingnag Rope Works", "Nautilus Kelp Foods", "Lagado Sunbeams", "Tellson's Bank"]


@udf()
def make_crawl(folder: str, articles: int) -> None:
    """Stands in for the crawler. Does nothing if its pages are there."""
    from news_data import make_pages
    from whole_files import write_unless_there

    pages = make_pages(articles, PERSONS, PLACES, COMPANIES)
    write_unless_there(Path(folder, f"crawl_{articles}.parquet"), pages)


flow = Flow(
    "news",
    schedule="@daily",
    tags=["flowopt", "example"],
    params={"folder": str(Path(tempfile.gettempdir()) / "flowopt-news"), "articles": 5_000},
)

crawl = flow.read("{{ params.folder }}/crawl_{{ params.articles }}.parquet")
flow.sink(make_crawl.bind(folder=param("folder"), articles=param("articles"))) >> crawl

(
    crawl.remove_markup("html", into="text")
    .drop_near_duplicates("text", similarity=0.7)
    .split_sentences("text", into="text")
    .derive(text=collapse_spaces)
    .filter(has_words.bind(at_least=5))
    .split_tokens("text")
    .find_entities(PERSONS, into="person")
    .filter("len(person) > 0")
    .find_entities(PLACES, into="place")
    .filter("len(place) > 0")
    .find_entities(COMPANIES, into="company")
    .filter("len(company) > 0")
    .filter("section = 'business'")
    .explode("person")
    .explode("place")
    .explode("company")
    .aggregate(by=["person", "company", "place"], sentences="count(*)", first_url="min(url)")
    .write("{{ params.folder }}/mentions/{{ ds }}.parquet")
)

dag = flow.to_dag()
