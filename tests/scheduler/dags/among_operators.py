"""Flows that hold ordinary Airflow tasks, and an ordinary DAG that holds a flow."""

from pathlib import Path

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, task
from scratch_folder import OUTPUT, PARAMS, note

from airflow_flowopt import Flow

EXPORT = "{{ params.folder }}/export.csv"
MAKE_EXPORT = f"printf 'n\\n7\\n8\\n' > '{EXPORT}'"


@task
def announce(folder: str) -> None:
    note(folder, "announced", ",".join(Path(folder, "out.csv").read_text().split()))


outer = Flow("with_operators", params=PARAMS)
export = outer.task(BashOperator, name="export", bash_command=MAKE_EXPORT)
exported = outer.read(EXPORT)
written = exported.derive(n="n * 10").write(OUTPUT)
export >> exported
written >> outer.task(announce, name="announce", folder="{{ params.folder }}")
outer_dag = outer.to_dag()

inner = Flow("tenfold")
inner.read(EXPORT).derive(n="n * 10").write(OUTPUT)
with DAG("with_task_group", params=PARAMS):
    upstream = BashOperator(task_id="export", bash_command=MAKE_EXPORT)
    upstream >> inner.to_task_group() >> announce("{{ params.folder }}")
