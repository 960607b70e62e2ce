"""A flow whose tries kill themselves at the points that a test has drawn."""

import itertools
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from scratch_folder import NUMBERS, OUTPUT, PARAMS, note

from airflow_flowopt import Flow, param, udf

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir"}


def lie_in_wait(context) -> None:
    folder, ti, task = context["params"]["folder"], context["ti"], os.getpid()
    # Its own store and temporary folder, so that the test can sweep them alone.
    os.environ["AIRFLOW__FLOWOPT__STORE"], tempfile.tempdir = f"{folder}/store", f"{folder}/tmp"
    drawn = json.loads(Path(folder, "points.json").read_text())[ti.task_id]
    points = itertools.count()

    def hear(event, arguments):
        if event in CHANGES and os.getpid() == task and next(points) == drawn[ti.try_number - 1]:
            note(folder, "struck", f"{ti.task_id} {event}")
            os.kill(task, signal.SIGKILL)

    if ti.try_number <= len(drawn):
        sys.addaudithook(hear)


@udf(pure=True)
def square(n: int, folder: str) -> int:
    note(folder, "processes", os.getpid())
    time.sleep(0.005)
    return n * n


def plus_one(n: int) -> int:
    return n + 1


@udf(external=True)
def look_up(n: int) -> int:
    return n % 97


settings = {"retries": 4, "retry_delay": 0, "on_execute_callback": lie_in_wait}
flow = Flow("killed_at_random", params=PARAMS | {"db": ""}, default_args=settings)
rows = (
    flow.read(NUMBERS)
    .derive(id="n", n=square.bind(folder=param("folder")))
    .recovery_point()
    .derive(n=plus_one)
    .derive(value=look_up)
    .select("id", "value")
)
rows.write_table("appended", conn_id="{{ params.db }}", mode="append")
rows.write(OUTPUT)
dag = flow.to_dag()
