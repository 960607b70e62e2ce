"""The reads whose files their own stage replaces. A retry needs those rows as they were."""

import os
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from upath import UPath

from airflow_flowopt.model import operations as op
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.graph import Node
from airflow_flowopt.runtime.locations import is_local
from airflow_flowopt.runtime.workplace import Workplace


def reads_to_keep(place: Workplace, nodes: Sequence[Node]) -> set[str]:
    """Kept rows make the writes safe to repeat, whichever of them a failed try has published."""
    steps, catalog, found = place.program.shape.flow.by_name, place.catalog, set()
    left = place.outbox.writes if place.outbox else ()
    for write in (node for node in nodes if node.step not in left):
        for read in (node for node in nodes if node.step in steps[write.step].follows):
            if isinstance(write.operation, op.Write) and isinstance(read.operation, op.Read):
                with suppress(FlowError):  # Running the write will say what is wrong.
                    target = _name(catalog.location(write.operation))
                    pattern = _name(catalog.location(read.operation))
                    is_read = target in map(_name, catalog.sources[read.step].files)
                    if is_read or fnmatchcase(target, pattern) or target.startswith(f"{pattern}/"):
                        found.add(read.name)
    return found


def refuse_own_output(place: Workplace, read: str, stamp_then: str) -> None:
    if stamp_then != place.catalog.sources[read].stamp:
        raise FlowError(
            "This run has already replaced its file, and the rows that it held are no longer kept. "
            "Reading it again could apply the change twice. To do that anyway, clear the task or "
            "start a new run."
        )


def _name(file: UPath) -> str:
    return os.path.realpath(file.path) if is_local(file) else file.path.rstrip("/")
