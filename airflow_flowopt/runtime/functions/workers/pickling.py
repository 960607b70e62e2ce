"""Pickles a job for a process that cannot import the author's files."""

import functools
import io
import marshal
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from types import CodeType, ModuleType
from typing import Any

from airflow_flowopt.runtime.functions.origins import imported_names, is_authors
from airflow_flowopt.runtime.functions.workers.serving import Job, Unavailable


@dataclass(frozen=True)
class Pickled:
    data: bytes
    imports: frozenset[str]
    """The top-level modules that the code in it imports as it runs."""


def pickled(job: Job, *, same_machine: bool = True) -> Pickled:
    """A DAG file goes by value. To another machine, so do the author's other modules."""
    import cloudpickle

    imports: set[str] = set()
    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = {
        name: module
        for name, module in list(sys.modules.items())
        if _is_authors(name, module) and not (same_machine and _can_be_imported(name))
    }

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, CodeType):
                imports.update(imported_by(value))
                # cloudpickle would drop the file's name, and with it the author's line.
                return marshal.loads, (marshal.dumps(value),)
            if isinstance(value, functools._lru_cache_wrapper) and value.__module__ in by_value:
                return _cached, (value.__wrapped__, dict(value.cache_parameters()))
            return super().reducer_override(value)

    # The identity may hold anything, and is of no use to a worker.
    implementation = replace(job.prepared.implementation, identity=None, bindings={})
    job = replace(job, prepared=replace(job.prepared, implementation=implementation))
    added = [module for name, module in by_value.items() if name not in registered]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        Pickler(file := io.BytesIO()).dump(job)
        return Pickled(file.getvalue(), frozenset(imports))
    except Exception as error:
        raise Unavailable(f"it cannot be pickled for a worker ({type(error).__name__})") from None
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def imported_by(code: CodeType) -> set[str]:
    """Top-level modules. What a relative import names is in a package that goes along anyway."""
    return {name.partition(".")[0] for name in imported_names(code, None)}


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _is_authors(name: str, module: object) -> bool:
    if type(module) is not ModuleType or module.__name__ != name:
        return False
    filename = vars(module).get("__file__")
    return bool(filename) and is_authors(str(filename))


def _can_be_imported(name: str) -> bool:
    """False for a DAG file, which Airflow loads under a made-up name."""
    return PathFinder.find_spec(name.partition(".")[0]) is not None
