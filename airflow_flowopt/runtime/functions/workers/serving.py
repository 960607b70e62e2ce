"""A worker's side of the work: evaluate chunks until the parent hangs up."""

import pickle
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from airflow_flowopt.runtime.functions.binding import Prepared
from airflow_flowopt.runtime.functions.failures import Aborted
from airflow_flowopt.runtime.functions.forms import Form, form_of
from airflow_flowopt.runtime.functions.invoker import Invoker
from airflow_flowopt.runtime.functions.workers import wire

NEEDS_AIRFLOW = "it uses Airflow, which only the task's own process can reach"


@dataclass(frozen=True)
class Job:
    prepared: Prepared
    types: Sequence[str]
    stop_at_error: bool

    def form(self) -> Form:
        return form_of(self.prepared.function, self.prepared.implementation, self.types)


class Unavailable(BaseException):
    """The function cannot run in a worker, so the parent goes on alone.

    Not an `Exception`, since it is raised through the function and must not become a row's error.
    """


def pack(chunk: pa.RecordBatch) -> memoryview:
    """Only the chunk's own rows: pickling a slice would copy the whole batch."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, chunk.schema) as writer:
        writer.write_batch(chunk)
    return memoryview(sink.getvalue())


def serve(channel: socket.socket, job: Job, *, spawned: bool = False) -> None:
    form = job.form()
    with suppress(EOFError, ConnectionError):
        request = wire.receive(channel)
        try:
            with Invoker(job.prepared) as invoker:
                while True:
                    chunk = pa.ipc.open_stream(pa.py_buffer(request)).read_next_batch()
                    outcome = form.evaluate(invoker, chunk, job.stop_at_error)
                    if spawned and "airflow.sdk" in sys.modules:
                        # Here a Variable would silently have its default, not its value.
                        raise Unavailable(NEEDS_AIRFLOW)
                    # A class from a DAG file cannot be pickled by name.
                    _answer(channel, replace(outcome, type=outcome.type.naming(None)))
                    request = wire.receive(channel)
        except (Aborted, Unavailable) as error:
            # Chunks that are already queued get the same answer, rather than a dead worker.
            while True:
                _answer(channel, error)
                wire.receive(channel)


def _answer(channel: socket.socket, answer: object) -> None:
    wire.flush_output()
    wire.send(channel, pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))


def main() -> None:
    """The program of a worker that was started afresh. Its first request is its job."""
    channel = wire.join_parent()
    with suppress(EOFError, ConnectionError):
        try:
            job = pickle.loads(wire.receive(channel))
        except Exception as error:
            _answer(channel, Unavailable(f"a worker could not load it ({type(error).__name__})"))
        else:
            _answer(channel, None)
            serve(channel, job, spawned=True)
