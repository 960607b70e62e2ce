"""A pure row function, packed so that another engine's machines call it as this task would."""

import builtins
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial

import pyarrow as pa

from airflow_flowopt.model.function import Function
from airflow_flowopt.runtime.functions.binding import prepare
from airflow_flowopt.runtime.functions.chunks import Chunks
from airflow_flowopt.runtime.functions.failures import Aborted, Failure
from airflow_flowopt.runtime.functions.forms import Form, concatenated, form_of
from airflow_flowopt.runtime.functions.implementation import Implementation, Resource, Template
from airflow_flowopt.runtime.functions.invoker import Invoker
from airflow_flowopt.runtime.functions.results import of_one_type, to_batch
from airflow_flowopt.runtime.functions.workers.pickling import pickled
from airflow_flowopt.runtime.functions.workers.sent_modules import SentModules, Source, sources_of
from airflow_flowopt.runtime.functions.workers.serving import NEEDS_AIRFLOW, Job, Unavailable
from airflow_flowopt.runtime.host import Host

_CHUNK_ROWS = 8192
# They tell of the machine and not of the row, so neither a guard nor `on_error` may absorb them.
_OF_THE_MACHINE = (ImportError, OSError, MemoryError, NameError)


@dataclass(frozen=True, repr=False)
class ShippedFunction:
    job: bytes
    sources: tuple[Source, ...]

    @contextmanager
    def opened(self) -> Iterator[Callable[[pa.RecordBatch], pa.RecordBatch]]:
        """What takes arguments, and gives for each row `v0`, `v1`, ..., `error` and `trace`."""
        modules, load = _loader(self)
        with modules.importable():
            job = load()
            form = form_of(job.prepared.function, job.prepared.implementation, job.types)
            with Invoker(job.prepared) as invoker:
                yield partial(_results, job, form, invoker)


def why_it_stays(implementation: Implementation) -> str | None:
    """What keeps a pure function in the task, beyond what its `Function` shows."""
    if implementation.python:
        return "it runs in an interpreter of its own"
    if implementation.takes_table:
        return "it takes a table, whose types may depend on all its rows"
    bindings = implementation.bindings.values()
    if any(isinstance(binding, Resource) and binding.conn_id for binding in bindings):
        return "it uses a connection, whose secrets stay in the task"
    return None


def shipped(
    function: Function, implementation: Implementation, host: Host, types: Sequence[str]
) -> ShippedFunction:
    """Raises `Aborted` if the function cannot leave this task."""
    if reason := why_it_stays(implementation):
        raise Aborted(reason)
    prepared = prepare(function, implementation, host)
    for name, binding in implementation.bindings.items():
        if isinstance(binding, Template) and host.redact(t := str(prepared.values[name])) != t:
            raise Aborted(f"its parameter '{name}' is a secret, which stays in the task")
    try:
        packed = pickled(Job(prepared, tuple(types), stop_at_error=False), same_machine=False)
    except Unavailable as error:
        raise Aborted(str(error)) from None
    return ShippedFunction(packed.data, sources_of(packed.imports))


@lru_cache(maxsize=16)
def _loader(function: ShippedFunction) -> tuple[SentModules, Callable[[], Job]]:
    """Once a process, so that what a function caches, such as a model, outlives one partition."""
    return SentModules(function.sources), lru_cache(partial(pickle.loads, function.job))


def _results(job: Job, form: Form, invoker: Invoker, arguments: pa.RecordBatch) -> pa.RecordBatch:
    implementation = job.prepared.implementation
    size = implementation.batch_size or _CHUNK_ROWS
    chunks = Chunks([arguments], arguments.num_rows, smallest=size, largest=size)
    outcomes = (form.evaluate(invoker, chunk, False) for chunk in chunks)
    outcome = concatenated(list(of_one_type(outcomes, implementation.returns)))
    if "airflow.sdk" in sys.modules:
        # Here a Variable would silently have its default, not its value.
        raise Aborted(NEEDS_AIRFLOW)
    for failure in filter(_is_of_the_machine, outcome.failures.values()):
        raise Aborted(failure.error)
    return to_batch(outcome, job.prepared.function, str)


def _is_of_the_machine(failure: Failure) -> bool:
    kind = getattr(builtins, failure.error.partition(":")[0], None)
    return isinstance(kind, type) and issubclass(kind, _OF_THE_MACHINE)
