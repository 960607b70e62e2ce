"""The ways in which a flow can go on after a change, each as edits of its snapshot."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from airflow_flowopt.model.fingerprints import digest
from airflow_flowopt.runtime.schemas.changes import Change, Precedent, likeness
from airflow_flowopt.runtime.schemas.snapshots import (
    Found,
    Snapshot,
    keeps_type,
    presented,
    unmatched,
)

Action = Literal["add", "leave_out", "drop", "fill", "rename", "retype", "cast", "move"]
_OTHER_NAMES = 2


@dataclass(frozen=True)
class Edit:
    action: Action
    column: str
    to: str = ""
    """A name or a type."""

    def __str__(self) -> str:
        return {
            "add": f"take the new column '{self.column}'",
            "leave_out": f"leave the new column '{self.column}' out",
            "drop": f"go on without '{self.column}'",
            "fill": f"read '{self.column}' as NULL where it is missing",
            "rename": f"read '{self.to}' as '{self.column}'",
            "retype": f"take '{self.column}' as {self.to}",
            "cast": f"cast '{self.column}' back to {self.to}, for as long as every value fits",
            "move": f"read {self.to} in place of '{self.column}'",
        }[self.action]

    @property
    def id(self) -> str:
        return digest(self.action, self.column.lower(), self.to.lower())[:8]


Edits = tuple[Edit, ...]


@dataclass(frozen=True)
class Repair:
    edits: Edits
    snapshot: Snapshot
    """As it would be afterwards."""
    precedents: int = 0
    """How many accepted repairs are like it."""

    def __str__(self) -> str:
        like = f" (like {self.precedents} accepted before)" if self.precedents else ""
        return ", and ".join(map(str, self.edits)) + like


def as_it_is(change: Change) -> Edits:
    """The flow sees the source as it now is."""
    match change.kind:
        case "added":
            return (Edit("add", change.column),)
        case "dropped":
            return (Edit("drop", change.column),)
        case "renamed":
            return Edit("drop", change.column), Edit("add", change.to)
    return (Edit("retype", change.column, change.after),)


def choices(change: Change, snapshot: Snapshot, found: Found, precedent: Precedent) -> list[Edits]:
    """The ways to meet one change, the most usual first."""
    name, taken = change.column, as_it_is(change)
    if change.kind == "added":
        return [taken, (Edit("leave_out", name),)]
    old = next(column for column in snapshot.columns if column.name == name)
    if change.kind in ("retyped", "resized"):
        there = next(there for seen, there in presented(snapshot, found) if seen.name == name)
        may_cast = there and not found.is_text and found.fits(there, old.type)
        return [taken, (Edit("cast", name, old.type),)] if may_cast else [taken]

    def read_from(to: str) -> Edits:
        """A change of type is not to be accepted unseen along with that of the name."""
        new = next(column for column in found.columns if column.name == to)
        is_alike = not old.is_settled or keeps_type(old, new, found)
        retyping = () if is_alike else (Edit("retype", name, new.shown_type),)
        return Edit("rename", name, to), *retyping

    others = sorted(
        (new for new in unmatched(snapshot, found) if new.name != change.to),
        key=lambda new: -likeness(old, new, snapshot, found, precedent),
    )
    renames = [read_from(new.name) for new in others[:_OTHER_NAMES]]
    filled = (Edit("fill", name), *taken[1:])
    if change.kind == "dropped":
        return [taken, filled, *renames]
    others_too = [] if change.is_certain else [(*each, *taken[1:]) for each in renames]
    neither = taken[0], Edit("leave_out", change.to)
    return [read_from(change.to), *others_too, taken, filled, neither]


def combined(chosen: Iterable[Edits]) -> Edits | None:
    """None if two columns would be read from one."""
    edits = [edit for each in chosen for edit in each]
    sources = [edit.to for edit in edits if edit.action == "rename"]
    if len(set(sources)) < len(sources):
        return None
    is_new = ("add", "leave_out")
    return tuple(e for e in edits if not (e.action in is_new and e.column in sources))


def repaired(snapshot: Snapshot, found: Found, edits: Sequence[Edit]) -> Snapshot:
    """Whatever the edits leave open is taken as it is."""
    columns = {column.name: column for column in snapshot.columns}
    for edit in (edit for edit in edits if edit.column in columns):
        column = columns[edit.column]
        if edit.action == "rename":
            columns[edit.column] = replace(column, aliases=(*column.aliases, edit.to))
        elif edit.action == "fill":
            columns[edit.column] = replace(column, is_optional=True)
        elif edit.action == "cast":
            columns[edit.column] = replace(column, is_cast=True)
    left_out = (*snapshot.left_out, *(edit.column for edit in edits if edit.action == "leave_out"))
    edited = replace(snapshot, columns=tuple(columns.values()), left_out=left_out, oid=found.oid)
    return replace(edited, columns=tuple(seen for seen, _ in presented(edited, found)))
