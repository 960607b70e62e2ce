"""What all the stages of one task share, and what the task keeps for its retries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from upath import UPath

from airflow_flowopt.costs.statistics import Observation, StageRecord
from airflow_flowopt.engines.duckdb.session import Saved, Session
from airflow_flowopt.model.fingerprints import digest
from airflow_flowopt.model.function import Function
from airflow_flowopt.model.recovery import Event
from airflow_flowopt.runtime.call_ledger import StoredLedger
from airflow_flowopt.runtime.catalog import DataCatalog
from airflow_flowopt.runtime.checksums import checksum
from airflow_flowopt.runtime.files import fetch
from airflow_flowopt.runtime.host import Host
from airflow_flowopt.runtime.kept import Checkpoints, Replaced
from airflow_flowopt.runtime.locations import is_web
from airflow_flowopt.runtime.program import Limits, Program
from airflow_flowopt.runtime.store import Store, folder_name
from airflow_flowopt.runtime.tracing.trace import Trace
from airflow_flowopt.runtime.transfers.outbox import Outbox

if TYPE_CHECKING:
    from airflow_flowopt.runtime.execution.evaluation import Evaluator

CHECKPOINTS = "checkpoints.json"


@dataclass
class Workplace:
    program: Program
    task_id: str
    session: Session
    catalog: DataCatalog
    host: Host
    cores: int
    folder: Store
    """This task's own, until it is cleared."""
    run: Store
    """The whole run's."""
    ledgers: Store
    checkpoints: Checkpoints
    observations: list[Observation] = field(default_factory=list)
    stages: list[StageRecord] = field(default_factory=list)
    seconds: float = 0.0
    """Inside steps so far."""
    trace: Trace = field(default_factory=Trace)
    note_unfinished: Callable[[str], None] = lambda path: None
    """Told of each local file outside the scratch folder that a kill would leave behind."""
    limits: Limits = field(default_factory=Limits)
    now: str = ""
    is_retry: bool = False
    """Whether an earlier try has left checkpoints."""
    stamps: dict[str, str] = field(default_factory=dict)
    """Of the sources that were looked up in the cache, and so perhaps never opened."""
    peek: Callable[["Evaluator"], None] | None = None
    """Of a deal task, which only looks at the rows that it runs ahead to, and stores none."""
    outbox: Outbox | None = None
    """Takes the writes that a stage-out task publishes."""
    events: list[Event] = field(default_factory=list)
    copies: dict[str, Saved] = field(default_factory=dict)
    """By their paths in the store: the tables that this try has written or checked."""

    def tell(self, event: Event) -> None:
        self.events.append(event)
        self.trace.mark(event.step, event.kind, event.detail)
        self.host.log(f"{event.step}: {event.detail}")

    def keep(self, query: str) -> tuple[Saved, Saved]:
        local, kept = self.folder.keep(query, self.session)
        self.copies[kept.path] = local
        return local, kept

    def intact(self, kept: Saved) -> Saved | None:
        if local := self.copies.get(kept.path) or self.folder.intact(kept, self.session.scratch):
            self.copies[kept.path] = local
        return local

    def record(self, checkpoints: Checkpoints) -> None:
        self.checkpoints = checkpoints
        self.folder.write(CHECKPOINTS, checkpoints, self.session.scratch)

    def stamp_of(self, read: str) -> str:
        """A source's version, or the one that was read if only this run has changed it since."""
        source = self.catalog.sources[read]
        earlier = self.checkpoints.stamps.get(read, source.stamp)
        for file in source.files if earlier != source.stamp else ():
            replaced = self.run.read(_replaced_name(file), Replaced)
            if replaced and read in replaced.read_before_by:
                (local,) = fetch([file], self.session.scratch)
                if checksum(local) in replaced.checksums:
                    return earlier
        return source.stamp

    def note_replacing(self, file: UPath, by: str, after: tuple[str, ...]) -> None:
        if after and not is_web(file):
            earlier = self.run.read(name := _replaced_name(file), Replaced) or Replaced((), ())
            checksums = (*earlier.checksums, checksum(by))
            self.run.write(name, Replaced(checksums, after), self.session.scratch)

    def ledger(self, function: Function) -> StoredLedger | None:
        if function.max_calls is None:
            return None
        folder = self.ledgers / folder_name(function.name)
        return StoredLedger(
            folder, folder_name(self.task_id), function.max_calls, self.session.scratch
        )


def _replaced_name(file: UPath) -> str:
    return f"replaced-{digest(file.path)}.json"
