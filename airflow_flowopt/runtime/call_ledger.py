"""Counts a run's calls of an external function in the store, across its tasks and retries."""

from dataclasses import dataclass
from pathlib import Path

from airflow_flowopt.runtime.store import Store


@dataclass(frozen=True)
class Reserved:
    calls: int


class StoredLedger:
    """Each task writes its own count, and only then adds up the others', so none overspends."""

    def __init__(self, folder: Store, task: str, max_calls: int, scratch: Path) -> None:
        self._folder, self._name, self._scratch = folder, f"{task}.json", scratch
        self._max_calls = max_calls
        self._reserved = self._count(self._name)

    def reserve(self, calls: int) -> int:
        self.release(-calls)
        others = (name for name in self._folder.whole_names() if name != self._name)
        excess = self._reserved + sum(map(self._count, others)) - self._max_calls
        refused = min(max(excess, 0), calls)
        self.release(refused)
        return calls - refused

    def release(self, calls: int) -> None:
        if calls:
            self._reserved -= calls
            self._folder.write(self._name, Reserved(self._reserved), self._scratch)

    def _count(self, name: str) -> int:
        reserved = self._folder.read(name, Reserved)
        return reserved.calls if reserved else 0
