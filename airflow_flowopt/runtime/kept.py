"""What a task keeps in the store for later tasks, and for its own retries."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_flowopt.costs.statistics import Beliefs
from airflow_flowopt.engines.duckdb.session import Saved
from airflow_flowopt.model.graph import Columns
from airflow_flowopt.model.schema import Schema


@dataclass(frozen=True)
class HandedTable:
    """A step's result, for steps in a later stage or task."""

    saved: Saved
    """With its path relative to the store."""
    schema: Schema
    """All of the step's columns, as written."""
    stored: Columns
    """Those that a later step needs, and what the file calls them."""
    ordered: bool


@dataclass(frozen=True)
class Receipt:
    """What a finished task leaves for the tasks after it."""

    now: str
    tables: Mapping[str, HandedTable] = field(default_factory=dict)
    skipped: tuple[str, ...] = ()
    upstream: tuple[str, ...] = ()
    """The references that the task was given."""


@dataclass(frozen=True)
class Checkpoints:
    done: Mapping[str, Saved | None] = field(default_factory=dict)
    """By the key of a node: its rows, if it gives any."""
    stamps: Mapping[str, str] = field(default_factory=dict)
    """Of the task's sources, as they were when it read them."""
    tunings: Mapping[str, Beliefs] = field(default_factory=dict)
    """By stage: what its plan was made from, so that a retry makes the same one."""


@dataclass(frozen=True)
class Replaced:
    """A file that the run writes after reading it. That is no change to its source."""

    checksums: tuple[str, ...]
    """Of what each try was about to put there. A kill can fall between that and any later note."""
    read_before_by: tuple[str, ...]
