"""Removes a task's hand-offs once the tasks that read them are done.

Only what could be computed again goes, since a reader may be cleared later. The rest, and the
receipts, stay for the retention time.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from posixpath import dirname

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.plan import Shape
from airflow_flowopt.runtime.cleaning.scratch import scratch_folder
from airflow_flowopt.runtime.kept import Receipt
from airflow_flowopt.runtime.store import Store, folder_name


@dataclass(frozen=True)
class DoneReading:
    task_id: str


def release(shape: Shape, reader: str, receipts: Mapping[str, str], store: Store) -> None:
    """After a task's success. `receipts` has the path of each that it took, by its task."""
    for task_id, path in receipts.items():
        # The mark lies beside the receipt, so it does not count once that task has run again.
        folder = Store(store.root, dirname(path))
        others = {_mark(s.task_id) for s in shape.segments if task_id in s.needs} - {_mark(reader)}
        with suppress(FlowError):  # Clean-up never fails a run whose work is done.
            if others:
                with scratch_folder() as scratch:
                    folder.write(_mark(reader), DoneReading(reader), scratch)
            if not others or others.issubset(folder.names()):
                discard(shape, [path], store)


def discard(shape: Shape, receipts: Collection[str], store: Store) -> None:
    root = Store(store.root)
    for path in receipts:
        tables = receipt.tables if (receipt := root.read(path, Receipt)) else {}
        kept = {t.saved.path for name, t in tables.items() if not is_recomputable(shape.flow, name)}
        for file in {table.saved.path for table in tables.values()} - kept:
            root.remove(file)


def _mark(task_id: str) -> str:
    return f"read-by-{folder_name(task_id)}.json"
