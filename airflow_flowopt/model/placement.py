"""Where a node can run, what that costs, and what the author wants of the choice."""

from collections.abc import Callable
from dataclasses import dataclass

from airflow_flowopt.model.graph import Graph, Node

DUCKDB = "duckdb"


@dataclass(frozen=True)
class Site:
    """An engine, and how much of it is used. Zero leaves a size to the engine."""

    engine: str = DUCKDB
    conn_id: str | None = None
    degree: int = 0
    """Threads or executors."""
    partitions: int = 0
    memory: int = 0
    """Bytes, for each executor."""


@dataclass(frozen=True)
class Rates:
    """What work on an engine costs until it has been measured."""

    startup: float = 0.0
    """Seconds, once in a task."""
    statement: float = 0.0
    """Seconds for each query."""
    slowness: float = 1.0
    """Its time for a relational step, as a multiple of DuckDB's on one core."""
    seconds_a_value_out: float = 0.0
    seconds_a_value_in: float = 0.0
    dollars_a_second: float = 0.0
    """For each unit of its degree."""
    degrees: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class Offer:
    """An engine that a run may use."""

    site: Site
    rates: Rates
    refusal: Callable[[Node, Graph], str | None]
    """Why the engine may not run a node, or `None` if it gives DuckDB's rows."""
