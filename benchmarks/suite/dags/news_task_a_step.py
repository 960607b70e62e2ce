"""Baseline A: a TaskFlow DAG with one task a step, on Polars, with Parquet hand-offs.

The first task also reads, and the last also explodes and writes.
"""

from typing import Any

from airflow.sdk import DAG, task
from news_shared import STEPS, Files


@task
def run(step: Any, source: Any, params: Any = None) -> str:
    import news_polars
    import polars as pl

    files, (name, *arguments) = Files.of(params), step
    rows = getattr(news_polars, name)(pl.scan_parquet(source or files.crawl), *arguments)
    is_last = tuple(step) == STEPS[-1]
    target = files.report if is_last else files.crawl.with_name(f"{'_'.join(step)}.parquet")
    rows.collect().write_parquet(target, compression="lz4")
    return str(target)


with DAG("news_task_a_step"):
    handed = None
    for each in STEPS:
        handed = run.override(task_id="_".join(each))(each, handed)
