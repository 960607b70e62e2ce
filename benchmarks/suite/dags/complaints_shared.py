"""What the hand-written DAGs share.

The two functions restate the example's, because importing that file would charge every baseline
task for loading and planning the flow. The benchmark compares rows, so they cannot drift apart.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl

PRODUCT_TAG = re.compile(r"#SKU(\d+)")


@cache
def analyzer() -> Any:
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    return SentimentIntensityAnalyzer()


def sentiment(text: str) -> float:
    return float(analyzer().polarity_scores(text)["compound"])


def product_of(text: str) -> int | None:
    tag = PRODUCT_TAG.search(text)
    return int(tag[1]) if tag else None


@dataclass(frozen=True)
class Files:
    """The paths that the example reads and writes, given the same run parameters."""

    posts: Path
    products: Path
    report: Path

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "Files":
        folder = Path(params["folder"])
        posts = folder / f"posts_{params['posts']}.{params['format']}"
        (folder / "report").mkdir(exist_ok=True)
        return cls(posts, folder / "products.parquet", folder / "report" / "baseline.parquet")


def scan_texts(path: Path) -> "pl.LazyFrame":
    import polars as pl

    return (pl.scan_csv(path) if path.suffix == ".csv" else pl.scan_parquet(path)).select("text")


def with_scores(posts: "pl.DataFrame") -> "pl.DataFrame":
    import polars as pl

    scores = map(sentiment, posts["text"].to_list())
    return posts.with_columns(score=pl.Series(list(scores), dtype=pl.Float64))


def with_product_ids(posts: "pl.DataFrame") -> "pl.DataFrame":
    import polars as pl

    ids = map(product_of, posts["text"].to_list())
    return posts.with_columns(product_id=pl.Series(list(ids), dtype=pl.Int64))


def write_report(complaints: "pl.DataFrame", path: Path) -> None:
    import polars as pl

    measures = {"complaints": pl.len().cast(pl.Int64), "worst_score": pl.col("score").min()}
    complaints.group_by("name").agg(**measures).write_parquet(path)
