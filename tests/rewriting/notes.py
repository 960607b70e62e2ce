"""For DAG files under test: notes what tasks and callbacks see, in a file for each DAG."""

import json
import os

from airflow.sdk import get_current_context

EVENTS = ("execute", "success", "failure", "retry", "skipped")


def note(*facts, context=None):
    ti = (context or get_current_context())["ti"]
    with open(f"{os.environ['AIRFLOW_HOME']}/{ti.dag_id}.notes", "a") as file:
        print(
            json.dumps([ti.task_id, ti.map_index, ti.try_number, *facts], default=repr), file=file
        )


def _callback(event):
    def callback(context):
        error = context.get("exception")
        note(event, error and type(error).__name__, context=context)

    return callback


CALLBACKS = {f"on_{event}_callback": _callback(event) for event in EVENTS}
