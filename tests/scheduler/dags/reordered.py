"""Ordinary DAGs that a test deploys anew, in another order, while their runs are in flight."""

import os
import time
from pathlib import Path

from airflow.sdk import DAG, chain, task
from scratch_folder import PARAMS, note, wait_for

IS_DEPLOYED = Path(os.environ["AIRFLOW_HOME"], "reordered").exists()
HELD = {"pool": "held_for_a_reorder"}


def work(params=None, ti=None):
    note(params["folder"], "done", ti.task_id)


def slow_work(params=None, ti=None):
    note(params["folder"], "begun", ti.task_id)
    while not IS_DEPLOYED:
        time.sleep(0.2)
    work(params, ti)


def wait_for_the_test(params=None):
    wait_for(params["folder"], "go")


def alert(context):
    note(context["params"]["folder"], "alerts", "failed")


def safe(name, function=work, **more):
    return task.flowopt(function, task_id=name, idempotent=True, **more)()


def dag(name):
    return DAG(name, params=PARAMS, tags=["flowopt"], on_failure_callback=alert)


def filters(name, selectivity, **more):
    return safe(name, pure=True, reads=name, cost=1, selectivity=selectivity, **more)


# Once their pools agree, the optimizer's order ends with `first`, whose task has ended.
with dag("reordered_by_hints"):
    first = filters("first", 0.9 if IS_DEPLOYED else 0.1)
    first >> filters("second", 0.5, **{} if IS_DEPLOYED else HELD) >> task(work, task_id="load")()

with dag("reordered_while_running"):
    tasks = [safe("first", slow_work), safe("second", **{} if IS_DEPLOYED else HELD)]
    chain(*tasks[:: -1 if IS_DEPLOYED else 1])

# No task is left to run, and the last one has succeeded.
with dag("reordered_before_the_end"):
    first, last = safe("first"), task(work, task_id="last")()
    second = safe("second", **{} if IS_DEPLOYED else HELD)
    chain(*(second, first, last) if IS_DEPLOYED else (first, last, second))

# The merged task is running, and the deploy leaves its members as they are.
with dag("reordered_elsewhere"):
    chain(safe("early"), safe("first", wait_for_the_test), task(work, task_id="last")())
    if not IS_DEPLOYED:
        task(work, task_id="second", **HELD)()

# `second` has done its work, in a task that the deploy removes.
with dag("reordered_when_done"):
    tasks = [safe("first"), safe("second", **{} if IS_DEPLOYED else {"pool_slots": 2})]
    chain(*tasks[:: -1 if IS_DEPLOYED else 1], task(work, task_id="load", **HELD)())
