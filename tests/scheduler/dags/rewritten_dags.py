"""Ordinary DAGs that the cluster policy rewrites, and a flow whose operators merge."""

import os
from pathlib import Path

from airflow.sdk import DAG, task

from airflow_flowopt import Flow

safe = task.flowopt(idempotent=True)
PARAMS = {"folder": "", "deaths": 0}


def note(params, line):
    with Path(params["folder"], "notes").open("a") as file:
        print(line, file=file)


def alert(context):
    note(context["params"], f"alert {context['ti'].task_id} {context['ti'].log_url}")


with DAG("merged_chain", params=PARAMS, tags=["flowopt"], default_args={"retry_delay": 0}):

    @task.flowopt(idempotent=True, retries=3)
    def first(params=None):
        note(params, "first")
        return (1, 2)

    @task.flowopt(idempotent=True, retries=1, on_failure_callback=alert)
    def dies(pair, params=None, ti=None):
        note(params, f"dies {ti.try_number}")
        if ti.try_number <= params["deaths"]:
            os._exit(1)
        return pair

    @safe
    async def last(params=None, ti=None):
        note(params, f"last {await ti.axcom_pull('dies')}")

    dies(first()) >> last()

with DAG("merged_by_a_deploy", params=PARAMS, tags=["flowopt"]):
    is_deployed = Path(os.environ["AIRFLOW_HOME"], "merged_by_a_deploy").exists()

    @task.flowopt(idempotent=is_deployed)
    def give(value):
        return value

    @task(pool="held_for_a_merge")
    def use(values, params=None):
        note(params, values)

    use([early := give(1), give(early)])


def make(params=None):
    Path(params["folder"], "made.csv").write_text("n\n1\n")
    return 5


def add(n):
    return n + 1


flow = Flow("merged_operators", params=PARAMS)
made = flow.task(make, idempotent=True)
added = flow.task(add, n=made, idempotent=True)
rows = added >> flow.read("{{ params.folder }}/made.csv")
rows.derive(m="n + {{ ti.xcom_pull('add') }}").write("{{ params.folder }}/out.csv")
merged_operators = flow.to_dag()
