"""Baseline B: the steps in written order inside one Airflow task, as one DAG for each engine."""

from typing import Any

from airflow.sdk import DAG, task
from complaints_shared import (
    Files,
    product_of,
    scan_texts,
    sentiment,
    with_product_ids,
    with_scores,
    write_report,
)
from spark_functions import local_spark, spark_function


def on_duckdb(params: Any = None) -> None:
    import duckdb
    import pyarrow as pa

    files = Files.of(params)
    database = duckdb.connect()

    def register(function: Any, sql_type: str) -> None:
        # Without side_effects, DuckDB calls a function again for each row that passes its filter.
        database.create_function(
            function.__name__,
            lambda texts: pa.array(map(function, texts.to_pylist())),
            ["VARCHAR"],
            sql_type,
            type="arrow",
            null_handling="special",
            side_effects=True,
        )

    register(sentiment, "DOUBLE")
    register(product_of, "BIGINT")
    query = """
        with scored as (select text, sentiment(text) as score from query_table($posts)),
        negative as (select score, product_of(text) as product_id from scored where score < 0)
        select name, count(*) as complaints, min(score) as worst_score
        from negative join read_parquet($products) using (product_id)
        group by name
    """
    paths = {"posts": str(files.posts), "products": str(files.products)}
    database.sql(query, params=paths).write_parquet(str(files.report))


def on_polars(params: Any = None) -> None:
    import polars as pl

    files = Files.of(params)
    negative = with_scores(scan_texts(files.posts).collect()).filter(pl.col("score") < 0)
    complaints = with_product_ids(negative).join(pl.read_parquet(files.products), on="product_id")
    write_report(complaints, files.report)


def on_pandas(params: Any = None) -> None:
    import pandas as pd

    files = Files.of(params)
    if files.posts.suffix == ".csv":
        posts = pd.read_csv(files.posts, usecols=["text"], engine="pyarrow")
    else:
        posts = pd.read_parquet(files.posts, columns=["text"])
    posts["score"] = posts["text"].map(sentiment)
    negative = posts[posts["score"] < 0]
    negative = negative.assign(product_id=negative["text"].map(product_of).astype("Int64"))
    complaints = negative.merge(pd.read_parquet(files.products), on="product_id")
    report = complaints.groupby("name", as_index=False).agg(
        complaints=("score", "size"), worst_score=("score", "min")
    )
    report.to_parquet(files.report, index=False)


def on_spark(params: Any = None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyspark.sql import functions as sql

    files = Files.of(params)
    with local_spark() as spark:
        if files.posts.suffix == ".csv":
            posts = spark.read.csv(str(files.posts), header=True, escape='"')
        else:
            posts = spark.read.parquet(str(files.posts))
        score = spark_function(sentiment, "double", pa.float64())
        product_id = spark_function(product_of, "bigint", pa.int64())
        report = (
            posts.withColumn("score", score("text"))
            .filter("score < 0")
            .withColumn("product_id", product_id("text"))
            .join(sql.broadcast(spark.read.parquet(str(files.products))), on="product_id")
            .groupBy("name")
            .agg(sql.count("*").alias("complaints"), sql.min("score").alias("worst_score"))
        )
        pq.write_table(report.toArrow(), files.report)


for run_steps in (on_duckdb, on_polars, on_pandas, on_spark):
    with DAG(f"complaints_{run_steps.__name__}"):
        task(run_steps)()
