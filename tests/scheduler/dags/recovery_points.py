"""Recovery points, in a flow and in an ordinary DAG."""

from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, task
from scratch_folder import NUMBERS, OUTPUT, PARAMS, note

from airflow_flowopt import Flow, param, udf
from airflow_flowopt.operators import RecoveryPointOperator


@udf(pure=True)
def squared(n: int, folder: str) -> int:
    note(folder, "calls", n)
    return n * n


flow = Flow("recovery_point", params=PARAMS)
squares = flow.read(NUMBERS).derive(m=squared.bind(folder=param("folder"))).recovery_point()
squares.derive(m="m + 1").write(OUTPUT)
flow_dag = flow.to_dag()

with DAG("recovery_point_alone", params=PARAMS) as ordinary:

    @task(retries=1, retry_delay=timedelta(0))
    def total(kept: str, params=None) -> None:
        folder = Path(params["folder"])
        if (folder / "numbers.csv").exists():
            (folder / "numbers.csv").unlink()
            raise OSError("the first try loses the original")
        (folder / "total").write_text(str(sum(map(int, Path(kept).read_text().split()[1:]))))

    total(RecoveryPointOperator(task_id="keep", source=NUMBERS).output)
