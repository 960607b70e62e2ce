"""DAGs that fail as written, in ways that rewriting could hide."""

import math

from airflow.sdk import DAG, task

short = task.flowopt(idempotent=True, cost=0.01)


def work(name):
    if name == "broken":
        raise ValueError("broken")


with DAG("short_circuit", tags=["flowopt"]):
    gate = task.short_circuit(lambda: False, task_id="gate")()
    for side, first in (("open", task(work)("start")), ("shut", gate)):
        names = ["fine", "broken", "other", "more"]
        batch = [short(work).override(task_id=f"{side}_{name}")(name) for name in names]
        first >> task(work)(side) >> batch
        batch[0] >> short(work).override(task_id=f"{side}_next", pool_slots=2)("next")

with DAG("no_json", tags=["flowopt"]):
    made = short(lambda: [math.nan]).override(task_id="make")()
    short(lambda value: repr(value)).override(task_id="show")(made)
