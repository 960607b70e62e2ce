"""Baseline B: the steps in written order inside one Airflow task, as one DAG for each engine."""

from typing import Any

import news_shared as news
from airflow.sdk import DAG, task
from spark_functions import local_spark, spark_function


def on_duckdb(params: Any = None) -> None:
    import duckdb
    import pyarrow as pa

    files, database = news.Files.of(params), duckdb.connect()

    def register(name: str, function: Any, takes: str) -> None:
        # Without side_effects, DuckDB calls a function again for each row that passes its filter.
        database.create_function(
            name,
            lambda values: pa.array(map(function, values.to_pylist()), pa.list_(pa.string())),
            [takes],
            "VARCHAR[]",
            type="arrow",
            side_effects=True,
        )

    register("sentences", news.sentences, "VARCHAR")
    register("tokens", news.tokens, "VARCHAR")
    for entity in news.NAMES:
        register(f"find_{entity}", news.finder(entity), "VARCHAR[]")
    crawl = database.read_parquet(str(files.crawl)).to_arrow_table()
    texts = list(map(news.plain_text, crawl["html"].to_pylist()))
    pages = crawl.drop_columns("html").append_column("text", [texts])
    database.register("pages", pages.filter(~news.is_copy(texts)))
    query = r"""
        with split as (select url, section, unnest(sentences(text)) as text from pages),
        tidy as (
            select * replace (regexp_replace(text, '\s\s+|[^\S ]', ' ', 'g') as text) from split
        ),
        long as (
            select url, section, tokens(text) as tokens from tidy
            where len(string_split(text, ' ')) >= $least
        ),
        persons as (select *, find_person(tokens) as person from long),
        places as (select *, find_place(tokens) as place from persons where len(person) > 0),
        firms as (select *, find_company(tokens) as company from places where len(place) > 0),
        business as (from firms where len(company) > 0 and section = 'business'),
        a as (select * replace (unnest(person) as person) from business),
        b as (select * replace (unnest(place) as place) from a),
        c as (select * replace (unnest(company) as company) from b)
        select person, company, place, count(*) as sentences, min(url) as first_url
        from c group by all
    """
    database.sql(query, params={"least": news.LEAST_WORDS}).write_parquet(str(files.report))


def on_polars(params: Any = None) -> None:
    import news_polars
    import polars as pl

    files = news.Files.of(params)
    rows = pl.scan_parquet(files.crawl)
    for name, *arguments in news.STEPS:
        rows = getattr(news_polars, name)(rows, *arguments)
    rows.collect().write_parquet(files.report)


def on_pandas(params: Any = None) -> None:
    import pandas as pd

    files = news.Files.of(params)
    rows = pd.read_parquet(files.crawl)
    rows["text"] = rows.pop("html").map(news.plain_text)
    rows = rows[~news.is_copy(rows["text"].to_list())]
    rows = rows.assign(text=rows["text"].map(news.sentences)).explode("text", ignore_index=True)
    rows["text"] = rows["text"].map(news.collapse_spaces)
    rows = rows[rows["text"].map(news.has_words)]
    rows = rows.assign(tokens=rows["text"].map(news.tokens))
    for entity in news.NAMES:
        rows = rows.assign(**{entity: rows["tokens"].map(news.finder(entity))})
        rows = rows[rows[entity].map(len) > 0]
    rows = rows[rows["section"] == "business"].explode("person").explode("place").explode("company")
    report = rows.groupby(news.KEYS, as_index=False).agg(
        sentences=("url", "size"), first_url=("url", "min")
    )
    report.to_parquet(files.report, index=False)


def on_spark(params: Any = None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyspark.sql import functions as sql

    def giving_lists(function: Any) -> Any:
        return spark_function(function, "array<string>", pa.list_(pa.string()))

    files = news.Files.of(params)
    with local_spark() as spark:
        text = spark_function(news.plain_text, "string", pa.string())("html")
        crawl = spark.read.parquet(str(files.crawl))
        # Which copy stays depends on all earlier pages, so that step runs on the driver.
        pages = crawl.select("url", "section", text.alias("text")).toArrow()
        rows = (
            spark.createDataFrame(pages.filter(~news.is_copy(pages["text"].to_pylist())))
            .withColumn("text", sql.explode(giving_lists(news.sentences)("text")))
            .withColumn("text", sql.regexp_replace("text", r"\s{2,}|[^\S ]", " "))
            .filter(sql.size(sql.split("text", " ")) >= news.LEAST_WORDS)
            .withColumn("tokens", giving_lists(news.tokens)("text"))
        )
        for entity in news.NAMES:
            rows = rows.withColumn(entity, giving_lists(news.finder(entity))("tokens"))
            rows = rows.filter(sql.size(entity) > 0)
        rows = rows.filter("section = 'business'")
        for entity in news.NAMES:
            rows = rows.withColumn(entity, sql.explode(entity))
        measures = sql.count("*").alias("sentences"), sql.min("url").alias("first_url")
        pq.write_table(rows.groupBy(*news.KEYS).agg(*measures).toArrow(), files.report)


for run_steps in (on_duckdb, on_polars, on_pandas, on_spark):
    with DAG(f"news_{run_steps.__name__}"):
        task(run_steps)()
