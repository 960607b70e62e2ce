"""Baseline A: a TaskFlow DAG with one task a step, on Polars, with Parquet hand-offs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import DAG, get_current_context, task
from complaints_shared import Files, scan_texts, with_product_ids, with_scores, write_report

if TYPE_CHECKING:
    import polars as pl


def hand_off(table: "pl.DataFrame") -> str:
    context = get_current_context()
    path = Path(context["params"]["folder"]) / f"{context['ti'].task_id}.parquet"
    table.write_parquet(path, compression="lz4")
    return str(path)


def load(path: str | Path) -> "pl.DataFrame":
    import polars as pl

    return pl.read_parquet(path)


@task
def read_posts(params: Any = None) -> str:
    return hand_off(scan_texts(Files.of(params).posts).collect())


@task
def score(posts: Any) -> str:
    return hand_off(with_scores(load(posts)))


@task
def keep_negative(posts: Any) -> str:
    table = load(posts)
    return hand_off(table.filter(table["score"] < 0))


@task
def look_up_product(posts: Any) -> str:
    return hand_off(with_product_ids(load(posts)).drop("text"))


@task
def join_catalogue(posts: Any, params: Any = None) -> str:
    return hand_off(load(posts).join(load(Files.of(params).products), on="product_id"))


@task
def report(complaints: Any, params: Any = None) -> None:
    write_report(load(complaints), Files.of(params).report)


with DAG("complaints_task_a_step"):
    report(join_catalogue(look_up_product(keep_negative(score(read_posts())))))
