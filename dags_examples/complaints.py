"""Which of our products do people complain about?

Written in the order that one would tell it: score every post, keep the negative ones, find their
product, keep ours. The optimizer sees that the join drops most posts and runs it before the costly
scoring. It is the running example of Kougka, Gounaris and Simitsis, "The many faces of
data-centric workflow optimization: a survey".

    flowopt explain dags_examples/complaints.py
    flowopt run dags_examples/complaints.py --param posts=200000
"""

import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from airflow_flowopt import Flow, param, udf

PRODUCT_TAG = re.compile(r"#SKU(\d+)")


@cache
def analyzer() -> Any:
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    return SentimentIntensityAnalyzer()


@udf(pure=True)
def sentiment(text: str) -> float:
    return float(analyzer().polarity_scores(text)["compound"])


@udf(pure=True)
def product_of(text: str) -> int | None:
    tag = PRODUCT_TAG.search(text)
    return int(tag[1]) if tag else None


@udf()
def make_data(folder: str, posts: int, file_format: str) -> None:
    """Stands in for whatever delivers the posts. Does nothing if they are there."""
    from complaints_data import make_catalogue, make_posts
    from whole_files import write_unless_there

    write_unless_there(Path(folder, "products.parquet"), make_catalogue())
    write_unless_there(Path(folder, f"posts_{posts}.{file_format}"), make_posts(posts))


flow = Flow(
    "complaints",
    schedule="@daily",
    tags=["flowopt", "example"],
    params={
        "folder": str(Path(tempfile.gettempdir()) / "flowopt-complaints"),
        "posts": 50_000,
        "format": "csv",
    },
)

data = flow.sink(
    make_data.bind(folder=param("folder"), posts=param("posts"), file_format=param("format"))
)
posts = flow.read("{{ params.folder }}/posts_{{ params.posts }}.{{ params.format }}")
products = flow.read("{{ params.folder }}/products.parquet")
data >> posts
data >> products

(
    posts.derive(score=sentiment)
    .filter("score < 0")
    .derive(product_id=product_of)
    .join(products, on="product_id")
    .aggregate(by="name", complaints="count(*)", worst_score="min(score)")
    .write("{{ params.folder }}/report/{{ ds }}.parquet")
)

dag = flow.to_dag()
