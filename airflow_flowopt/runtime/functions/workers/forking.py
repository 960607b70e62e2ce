"""Starts a worker as a copy of this process, which needs nothing to be importable or pickled."""

import fcntl
import gc
import os
import signal
import socket
import stat
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from airflow_flowopt.runtime.functions.workers import wire
from airflow_flowopt.runtime.functions.workers.process import Process, in_main_thread

if TYPE_CHECKING:  # It loads Arrow, which a flow without functions never needs.
    from airflow_flowopt.runtime.functions.workers.serving import Job

# Their thread pools do not survive a fork, and a call that uses one would wait for ever.
_FORK_UNSAFE = frozenset(
    {
        "jax",
        "lightgbm",
        "numba",
        "onnxruntime",
        "polars",
        "sklearn",
        "tensorflow",
        "torch",
        "xgboost",
    }
)
_TASK_RUNNER = "airflow.sdk.execution_time.task_runner"


def fork_is_safe() -> bool:
    return sys.platform == "linux" and _FORK_UNSAFE.isdisjoint(sys.modules)


class _Forked:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._code: int | None = None
        self._lock = threading.Lock()

    def poll(self) -> int | None:
        with self._lock:
            if self._code is None:
                try:
                    pid, status = os.waitpid(self._pid, os.WNOHANG)
                    self._code = os.waitstatus_to_exitcode(status) if pid else None
                except ChildProcessError:
                    self._code = 1  # Someone else collected it.
            return self._code

    def kill(self) -> None:
        with self._lock, suppress(ProcessLookupError):
            if self._code is None:
                os.kill(self._pid, signal.SIGKILL)


def fork_worker(job: "Job", siblings: Sequence[Process]) -> Process:
    from airflow_flowopt.runtime.functions.workers.serving import serve

    return fork(lambda channel: serve(channel, job), siblings, job.prepared.function.name)


def fork(work: Callable[[socket.socket], None], siblings: Sequence[Process], name: str) -> Process:
    """The child does the work, given its end of the channel, and dies with this process."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    parent, from_main_thread = os.getpid(), in_main_thread()
    wire.flush_output()  # Or the child would print it again.
    # No handler of the parent's may run in the child before it has been taken off.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings():
            # The other threads are DuckDB's and Arrow's, whose work the child never waits for.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            inherited = [ours, *(sibling.channel for sibling in siblings)]
            _live(work, theirs, inherited, parent, from_main_thread)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    return Process(_Forked(pid), ours, name)


def _live(
    work: Callable[[socket.socket], None],
    channel: socket.socket,
    inherited: list[socket.socket],
    parent: int,
    from_main_thread: bool,
) -> NoReturn:
    status = 1
    try:
        gc.freeze()  # The parent's garbage is not ours to finalize, and its pages stay shared.
        for other in inherited:
            other.close()
        _reset_signals()
        _leave_supervisor()
        _reopen_files()
        wire.die_with(parent, from_main_thread)
        wire.print_whole_lines()
        work(channel)
        status = 0
    except SystemExit as exit_:
        status = exit_.code if isinstance(exit_.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            wire.flush_output()
        finally:
            os._exit(status)  # Skips the parent's exit handlers and `finally` blocks.


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _leave_supervisor() -> None:
    """Two processes on an Airflow task's one socket would take each other's answers."""
    descriptors = {0}
    task_runner = sys.modules.get(_TASK_RUNNER)
    if task_runner and (comms := getattr(task_runner, "SUPERVISOR_COMMS", None)):
        with suppress(AttributeError):
            descriptors.add(comms.socket.fileno())
        vars(task_runner)["SUPERVISOR_COMMS"] = _NoSupervisor(comms)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors - {-1}:
        os.dup2(nowhere, descriptor)


class _NoSupervisor:
    def __init__(self, replaced: object) -> None:
        self._replaced = replaced  # Kept, so that nothing of it is finalized here.

    def send(self, *_: object, **__: object) -> NoReturn:
        from airflow_flowopt.runtime.functions.workers.serving import NEEDS_AIRFLOW, Unavailable

        raise Unavailable(NEEDS_AIRFLOW)

    asend = send


def _reopen_files() -> None:
    """Give each file that is open for reading a position of its own, as if opened here."""
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                reading = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
                if reading and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                    os.dup2(own, descriptor, inheritable=False)
                    os.close(own)
