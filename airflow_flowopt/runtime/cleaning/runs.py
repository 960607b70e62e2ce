"""Sweeps the store's run folders: killed tasks' leftovers at once, the rest when it is old."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.files import shown
from airflow_flowopt.runtime.cleaning.presence import PRESENCE, UNFINISHED, Presence
from airflow_flowopt.runtime.locations import explained, is_local
from airflow_flowopt.runtime.store import Store

# The store may be a folder that holds other things too. Only these names make a folder ours.
_FOLDER = re.compile(r"[\w-]{1,80}-[0-9a-f]{8}")
_FILE = re.compile(
    r"(receipt|checkpoints|beginning)\.json|\d{8}T\d{12}-[0-9a-f]{8}\.json"
    rf"|{PRESENCE.pattern}|{UNFINISHED.pattern}"
)


@dataclass(frozen=True)
class Swept:
    what: str
    place: str
    size: int


def flow_folders(store: Store) -> list[Store]:
    named = (store / name for name in store.names() if _FOLDER.fullmatch(name))
    return [it for it in named if not is_local(it.root) or Path(it.root.path, it.path).is_dir()]


def remove_run(run: Store) -> None:
    """A file that shows the folder to be ours goes last, so a kill leaves the rest to a sweep."""
    if is_local(run.root):
        with suppress(FlowError, OSError):
            names = run.names()
            Path(run.root.path, run.path, f".flowopt-{uuid4().hex}").touch()
            for name in names:
                run.remove(name)
    run.remove()


def sweep_runs(
    flow: Store, retention: timedelta, dry_run: bool = False, sparing: Store | None = None
) -> Iterator[Swept]:
    oldest = time.time() - retention.total_seconds()
    for run in flow_folders(flow):
        if sparing and run.path == sparing.path:
            continue
        with explained("list", place := run.root / run.path), suppress(FileNotFoundError):
            listed = place.fs.find(place.path, detail=True)
            sizes = {os.path.relpath(path, place.path): i["size"] for path, i in listed.items()}
            if sizes and not any(_FILE.fullmatch(os.path.basename(name)) for name in sizes):
                continue
            tasks = _presences(run, sizes)
            is_old = not any(task.is_alive for task in tasks.values()) and all(
                (place / name).stat().st_mtime < oldest for name in sizes or [""]
            )
            for task in tasks.values():
                if is_old or task.is_alive is False:
                    yield from _sweep_outputs(task, dry_run)
            if is_old:
                yield Swept("run", shown(str(place)), sum(sizes.values()))
                if not dry_run:
                    remove_run(run)


def _presences(run: Store, files: Mapping[str, int]) -> dict[str, Presence]:
    found = {}
    for name in files:
        with suppress(FlowError):
            if PRESENCE.fullmatch(os.path.basename(name)) and (task := run.read(name, Presence)):
                found[name] = task
    return found


def _sweep_outputs(task: Presence, dry_run: bool) -> Iterator[Swept]:
    for path in task.leftovers():
        yield Swept("unfinished output", path, os.path.getsize(path))
        if not dry_run:
            os.unlink(path)
