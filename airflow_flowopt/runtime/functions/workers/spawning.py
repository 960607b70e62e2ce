"""Starts a worker as a new interpreter, where a fork is not safe."""

import os
import sys

from airflow_flowopt.runtime.functions.workers import serving
from airflow_flowopt.runtime.functions.workers.process import Process, launch
from airflow_flowopt.runtime.functions.workers.serving import Job


def spawn_worker(job: Job) -> Process:
    """The worker waits for `pickled(job)` as its first request."""
    command = [sys.executable, "-c", f"from {serving.__name__} import main; main()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return launch(command, environment, job.prepared.function.name)
