"""Baseline C: one task, tuned by hand.

The lookup is a native regular expression, the join runs first, and each distinct text that is left
is scored once, on every core.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from airflow.sdk import DAG, task
from complaints_shared import PRODUCT_TAG, Files, analyzer, scan_texts, sentiment, write_report


@task
def tuned(params: Any = None) -> None:
    files = Files.of(params)
    # Not multiprocessing.Pool: it ends its workers by SIGTERM, which Airflow's handler swallows.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(mp_context=fork, initializer=analyzer) as pool:
        # Forks before Polars starts its threads. The lexicon loads while the file is read.
        pool.submit(sentiment, "")
        import polars as pl

        product_id = pl.col("text").str.extract(PRODUCT_TAG.pattern).cast(pl.Int64)
        ours = (
            scan_texts(files.posts)
            .with_columns(product_id=product_id)
            .join(pl.scan_parquet(files.products), on="product_id")
            .select("text", "name")
            .collect()
        )
        texts = ours["text"].unique()
        scores = list(pool.map(sentiment, texts.to_list(), chunksize=500))
    negative = pl.DataFrame({"text": texts, "score": scores}).filter(pl.col("score") < 0)
    write_report(ours.join(negative, on="text"), files.report)


with DAG("complaints_hand_tuned"):
    tuned()
