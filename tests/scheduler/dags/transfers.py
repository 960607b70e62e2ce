"""Transfers, with the store on S3 and a file of recovery policies."""

import json
import os
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, get_parsing_context
from scratch_folder import NUMBERS, OUTPUT, PARAMS, note

from airflow_flowopt import Flow, param, udf
from airflow_flowopt.operators import MoveOperator, StageInOperator, StageOutOperator

# These settings are for the workers of these DAGs alone, and the test has them only once it runs.
if get_parsing_context().dag_id in ("on_s3", "transfers_alone"):
    os.environ.update(json.loads(Path(os.environ["AIRFLOW_HOME"], "s3.json").read_text()))

AT_ONCE = {"retry_delay": timedelta(seconds=0)}


@udf(pure=True)
def tenth_of(n: int, folder: str) -> int:
    note(folder, "calls", n)
    return 10 // n


on_s3 = Flow("on_s3", params={**PARAMS, "bucket": ""}, default_args={"retries": 2, **AT_ONCE})
(
    on_s3.read("s3://{{ params.bucket }}/numbers.csv", conn_id="lake")
    .derive(tenth=tenth_of.bind(folder=param("folder")))
    .write("s3://{{ params.bucket }}/out.csv", conn_id="lake")
)
on_s3_dag = on_s3.to_dag()

with DAG("transfers_alone", params={**PARAMS, "bucket": ""}):
    fetched = StageInOperator(
        task_id="fetch",
        source="s3://{{ params.bucket }}/plain.csv",
        source_conn_id="lake",
        target="{{ params.folder }}/fetched/",
    )
    converted = MoveOperator(
        task_id="convert",
        source="{{ ti.xcom_pull('fetch')[0] }}",
        target="{{ params.folder }}/plain.jsonl",
    )
    published = StageOutOperator(
        task_id="publish",
        source="{{ params.folder }}/plain.jsonl",
        target="s3://{{ params.bucket }}/plain.jsonl",
        target_conn_id="lake",
    )
    fetched >> converted >> published


def step_named(name: str, fails: bool = False):
    def step(n: int, folder: str) -> int:
        note(folder, "steps", name)
        if fails:
            raise ValueError("it always raises")
        return n

    return udf(name=name)(step).bind(folder=param("folder"))


def alert(context) -> None:
    note(context["params"]["folder"], "alerts", str(context["exception"]).splitlines()[0])


settings = {"retries": 1, "on_failure_callback": alert, **AT_ONCE}
always_failing = Flow("always_failing", params=PARAMS, default_args=settings)
one_row = always_failing.read(NUMBERS).limit(1)
one_row = one_row.derive(a=step_named("A")).derive(b=step_named("B", fails=True))
one_row.derive(c=step_named("C")).write(OUTPUT)
always_failing_dag = always_failing.to_dag()
