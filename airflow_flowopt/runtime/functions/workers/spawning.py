"""Starts a worker as a new interpreter, where a fork is not safe."""

import io
import marshal
import os
import sys
from dataclasses import replace
from importlib.machinery import PathFinder
from types import CodeType, ModuleType
from typing import Any

from airflow_flowopt.runtime.functions.origins import is_authors
from airflow_flowopt.runtime.functions.workers import serving
from airflow_flowopt.runtime.functions.workers.process import Process, launch
from airflow_flowopt.runtime.functions.workers.serving import Job, Unavailable


def spawn_worker(job: Job) -> Process:
    """The worker waits for `pickled(job)` as its first request."""
    command = [sys.executable, "-c", f"from {serving.__name__} import main; main()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return launch(command, environment, job.prepared.function.name)


def pickled(job: Job) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, CodeType):
                # cloudpickle would drop the file's name, and with it the author's line.
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    # The identity may hold anything, and is of no use to a worker.
    implementation = replace(job.prepared.implementation, identity=None, bindings={})
    job = replace(job, prepared=replace(job.prepared, implementation=implementation))
    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [
        module
        for name, module in list(sys.modules.items())
        if name not in registered and _cannot_be_imported(name, module)
    ]
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        Pickler(file := io.BytesIO()).dump(job)
        return file.getvalue()
    except Exception as error:
        raise Unavailable(f"it cannot be pickled for a worker ({type(error).__name__})") from None
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _cannot_be_imported(name: str, module: object) -> bool:
    """True for a DAG file, which Airflow loads under a made-up name."""
    if type(module) is not ModuleType or module.__name__ != name:
        return False
    filename = vars(module).get("__file__")
    if not filename or not is_authors(filename):
        return False
    return PathFinder.find_spec(name.partition(".")[0]) is None
