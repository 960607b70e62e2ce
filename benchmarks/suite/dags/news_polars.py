"""The news flow's steps on Polars, each of which leaves only the columns that later ones need."""

from collections.abc import Callable
from typing import Any

import news_shared as news
import polars as pl
import pyarrow as pa


def _lists(column: pl.Series, function: Callable[[Any], list[str]]) -> pl.Series:
    """Polars takes lists from Arrow much faster than from Python."""
    return pl.Series(pa.array(map(function, column.to_list()), pa.list_(pa.string())))


def remove_markup(pages: pl.DataFrame) -> pl.DataFrame:
    texts = list(map(news.plain_text, pages["html"].to_list()))
    return pages.select("url", "section", text=pl.Series(texts, dtype=pl.String))


def drop_copies(pages: pl.DataFrame) -> pl.DataFrame:
    return pages.filter(~news.is_copy(pages["text"].to_list()))


def split_sentences(pages: pl.DataFrame) -> pl.DataFrame:
    return pages.with_columns(text=_lists(pages["text"], news.sentences)).explode("text")


def collapse_spaces(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(pl.col("text").str.replace_all(r"\s{2,}|[^\S ]", " "))


def keep_long(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.col("text").str.count_matches(" ", literal=True) + 1 >= news.LEAST_WORDS)


def split_tokens(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select("url", "section", tokens=_lists(rows["text"], news.tokens))


def find(rows: pl.DataFrame, entity: str) -> pl.DataFrame:
    return rows.with_columns(_lists(rows["tokens"], news.finder(entity)).alias(entity))


def keep_found(rows: pl.DataFrame, entity: str) -> pl.DataFrame:
    return rows.filter(pl.col(entity).list.len() > 0)


def keep_business(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(section="business").select("url", *news.KEYS)


def count_mentions(rows: pl.DataFrame) -> pl.DataFrame:
    mentions = rows.explode("person").explode("place").explode("company")
    measures = {"sentences": pl.len().cast(pl.Int64), "first_url": pl.col("url").min()}
    return mentions.group_by(news.KEYS).agg(**measures)
