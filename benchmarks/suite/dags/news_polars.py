"""The news flow's steps on Polars, each of which leaves only the columns that later ones need."""

from collections.abc import Callable
from typing import Any

import news_shared as news
import polars as pl
import pyarrow as pa


def _lists(column: str, function: Callable[[Any], list[str]]) -> pl.Expr:
    def on_batch(values: pl.Series) -> pl.Series:
        # Polars takes lists from Arrow much faster than from Python.
        return pl.Series(pa.array(map(function, values.to_list()), pa.list_(pa.string())))

    return pl.col(column).map_batches(on_batch, pl.List(pl.String), is_elementwise=True)


def remove_markup(pages: pl.LazyFrame) -> pl.LazyFrame:
    text = pl.col("html").map_elements(news.plain_text, pl.String)
    return pages.select("url", "section", text=text)


def drop_copies(pages: pl.LazyFrame) -> pl.LazyFrame:
    # Collected, so that no later filter can hide an earlier page from it.
    whole = pages.collect()
    return whole.filter(~news.is_copy(whole["text"].to_list())).lazy()


def split_sentences(pages: pl.LazyFrame) -> pl.LazyFrame:
    return pages.with_columns(text=_lists("text", news.sentences)).explode("text")


def collapse_spaces(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.with_columns(pl.col("text").str.replace_all(r"\s{2,}|[^\S ]", " "))


def keep_long(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.filter(pl.col("text").str.count_matches(" ", literal=True) + 1 >= news.LEAST_WORDS)


def split_tokens(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.select("url", "section", tokens=_lists("text", news.tokens))


def find(rows: pl.LazyFrame, entity: str) -> pl.LazyFrame:
    return rows.with_columns(_lists("tokens", news.finder(entity)).alias(entity))


def keep_found(rows: pl.LazyFrame, entity: str) -> pl.LazyFrame:
    return rows.filter(pl.col(entity).list.len() > 0)


def keep_business(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.filter(section="business").select("url", *news.KEYS)


def count_mentions(rows: pl.LazyFrame) -> pl.LazyFrame:
    mentions = rows.explode("person").explode("place").explode("company")
    measures = {"sentences": pl.len().cast(pl.Int64), "first_url": pl.col("url").min()}
    return mentions.group_by(news.KEYS).agg(**measures)
