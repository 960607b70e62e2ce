"""What is kept of an exception that a function raised."""

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.runtime.functions.origins import is_authors, is_ours, place

_AIRFLOW_CONTROL = {"AirflowSkipException", "AirflowFailException", "AirflowRescheduleException"}
_LONGEST_ERROR = 1000
_MOST_FRAMES = 10

Frame = tuple[str, int | None, str, str | None]
"""File, line number, function and source line."""


class Aborted(FlowError):
    """Ends the step, whatever `retries` and `on_error` say: it is no one row's fault."""


@dataclass(frozen=True)
class Failure:
    error: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, RaisedElsewhere):
            return error.failure
        # It loads Arrow, which a flow without functions never needs.
        from airflow_flowopt.runtime.functions.values.checks import Misfit

        name = "TypeError" if isinstance(error, Misfit) else type(error).__name__
        frames = traceback.extract_tb(error.__traceback__)
        return cls.at(name, str(error), [(f.filename, f.lineno, f.name, f.line) for f in frames])

    @classmethod
    def at(cls, name: str, message: str, frames: Iterable[Frame]) -> "Failure":
        outside = [frame for frame in frames if not is_ours(frame[0])]
        # A function from an installed package has no frame of the author's own.
        shown = [frame for frame in outside if is_authors(frame[0])] or outside[-1:]
        lines = (
            f"{place(filename, number)} in {function}: {source or ''}".rstrip(": ")
            for filename, number, function, source in shown[-_MOST_FRAMES:]
        )
        return cls(f"{name}: {message}" if message else name, "\n".join(lines))

    def redacted(self, redact: Callable[[str], str]) -> "Failure":
        """Safe to store. Secrets go first, because one that is cut or reflowed would be missed."""
        error = " ".join(redact(self.error).split())
        if len(error) > _LONGEST_ERROR:
            half = _LONGEST_ERROR // 2
            error = f"{error[:half]} ... {error[-half:]}"
        return Failure(error.encode(errors="backslashreplace").decode(), redact(self.trace))

    def __str__(self) -> str:
        return "\n  ".join([self.error, *self.trace.splitlines()])


class RaisedElsewhere(Exception):
    """Stands for an exception in another interpreter."""

    def __init__(self, failure: Failure, retry_after: object) -> None:
        super().__init__(failure.error)
        self.failure, self.retry_after = failure, retry_after


def steers_airflow(error: BaseException) -> bool:
    """Whether it asks Airflow to skip, reschedule or fail the task at once."""
    return any(
        cls.__name__ in _AIRFLOW_CONTROL and cls.__module__.startswith("airflow")
        for cls in type(error).__mro__
    )
