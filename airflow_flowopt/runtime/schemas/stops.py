"""A schema change that has stopped a run, and how it reads."""

from dataclasses import dataclass

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.runtime.schemas.changes import Change
from airflow_flowopt.runtime.schemas.repairs import Repair


@dataclass(frozen=True)
class Finding:
    change: Change
    effect: str
    stops: bool


@dataclass(frozen=True)
class Stopped:
    id: str
    flow: str
    step: str
    source: str
    key: str
    place: str
    terms: str
    """Of the snapshot that its repairs were made for."""
    findings: tuple[Finding, ...]
    repairs: tuple[Repair, ...]
    """The best first. The whole flow is valid with each."""
    asks: bool = False
    """Whether its policy is to prompt."""
    dag: str | None = None

    @property
    def owner(self) -> str:
        return self.flow if self.dag in (None, self.flow) else f"{self.flow} in {self.dag}"

    @property
    def headline(self) -> str:
        return f"The schema of '{self.source}' has changed"

    def command(self, repair: int) -> str:
        return f"flowopt accept {self.id}" + f" --repair {repair}" * (repair > 1)

    def __str__(self) -> str:
        lines = [f"{self.headline}."]
        lines += (f"  - {finding.change}: {finding.effect}" for finding in self.findings)
        if not self.repairs:
            lines.append("No repair makes the flow valid. Restore the source, or edit the flow.")
        for number, repair in enumerate(self.repairs, start=1):
            lines.append(f"{'Or' if number > 1 else 'Proposed repair'}: {repair}.")
            lines.append(f"  {self.command(number)}")
        return "\n".join(lines)


class SchemaChanged(FlowError):
    def __init__(self, stopped: Stopped, cause: str = "") -> None:
        super().__init__(f"{cause}\n{stopped}".lstrip())
        self.stopped = stopped
