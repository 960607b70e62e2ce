"""Removes the traces of a flow's oldest runs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from airflow_flowopt.model.fingerprints import digest
from airflow_flowopt.runtime.store import Store
from airflow_flowopt.runtime.tracing.records import PLANS

RUNS_KEPT = 200
# Listing a bucket takes time, so only one run in about this many looks for old records.
_RUNS_BETWEEN_LOOKS = 16
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")


def now_and_then_forget_old_traces(run: Store) -> None:
    """`run` is a run's own folder, or that of its traces."""
    if int(digest(run.path)[:8], 16) % _RUNS_BETWEEN_LOOKS == 0:
        forget_old_traces(Store(run.root) / PLANS / run.path.split("/")[-2])


def forget_old_traces(flow: Store, kept: int = RUNS_KEPT) -> None:
    with suppress(Exception):  # Clean-up never fails a run whose work is done.
        folder = flow.root / flow.path
        files = folder.fs.find(folder.path, detail=True)
        newest_first = sorted(files, key=lambda path: _changed(files[path]), reverse=True)
        for run in list(dict.fromkeys(path.split("/")[-2] for path in newest_first))[kept:]:
            flow.remove(run)


def _changed(file: Mapping[str, Any]) -> Any:
    return next(file[name] for name in _TIMES if name in file)
