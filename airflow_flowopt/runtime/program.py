"""What a task runs, and the resources that it may use."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from airflow_flowopt.costs.statistics import Beliefs, Knowledge
from airflow_flowopt.model.plan import Shape
from airflow_flowopt.model.schema_policy import SchemaPolicies
from airflow_flowopt.runtime.functions.implementation import Implementation
from airflow_flowopt.runtime.interceptor import Interceptor


@dataclass(frozen=True)
class Program:
    """A flow's shape with the parts that no plan holds."""

    shape: Shape
    implementations: Mapping[str, Implementation]
    """By `Function.key`."""
    base: str
    """What relative paths resolve against."""
    interceptor: Interceptor = field(default_factory=Interceptor)
    locked: Callable[[], Beliefs] = dict
    """The lock file's measurements, which stand in where history has none."""
    schemas: SchemaPolicies | None = None
    """None if its sources have no snapshots."""

    def with_locked(self, known: Knowledge) -> Knowledge:
        return replace(known, models={**self.locked(), **known.models})


@dataclass(frozen=True)
class Limits:
    workers: int = 0
    memory_limit: str = ""
    cache_size: str = ""

    @property
    def cores(self) -> int:
        return self.workers or usable_cores()


def usable_cores() -> int:
    """Those of the machine, less what the process's affinity or its container's quota deny it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores or 1, -(-int(quota) // int(period)))
    except (OSError, ValueError):
        return cores or 1
