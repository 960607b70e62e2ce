"""A flow that sets everything that must reach Airflow."""

from datetime import UTC, datetime, timedelta
from typing import Any

from scratch_folder import NUMBERS, OUTPUT, PARAMS, note

from airflow_flowopt import Flow, udf


def note_task(context: Any) -> None:
    note(context["params"]["folder"], "succeeded_tasks", context["ti"].task_id)


def note_run(context: Any) -> None:
    note(context["dag_run"].conf["folder"], "succeeded_runs", context["run_id"])


@udf(pure=True)
def square(n: int) -> int:
    return n * n


flow = Flow(
    "settings",
    schedule="0 6 * * *",
    start_date=datetime(2100, 1, 1, tzinfo=UTC),
    tags=["finance", "daily"],
    params={**PARAMS, "least": 2, "most": 5},
    default_args={"owner": "analytics", "retries": 1, "on_success_callback": note_task},
    on_success_callback=note_run,
)
(
    flow.read(NUMBERS)
    .filter("n between {{ params.least }} and {{ params.most }}")
    .derive(squared=square)
    .options(retries=4, pool="models", queue="large", execution_timeout=timedelta(minutes=7))
    .write(OUTPUT)
)
dag = flow.to_dag()
