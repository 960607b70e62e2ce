"""Checks what an author says about recovery and reuse."""

from datetime import timedelta

from airflow_flowopt.authoring.arguments import is_number
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.recovery import Recovery


def recovery_of(reuse: object, max_work_lost: object, failure_rate: object) -> Recovery:
    if not isinstance(reuse, bool):
        raise FlowError(f"reuse= is True or False, not {reuse!r}.")
    if isinstance(max_work_lost, timedelta):
        max_work_lost = max_work_lost.total_seconds()
    return Recovery(
        reuse,
        _above_zero(max_work_lost, "max_work_lost= is a timedelta or seconds"),
        _above_zero(failure_rate, "failure_rate= is the failures in an hour of work"),
    )


def _above_zero(value: object, expected: str) -> float | None:
    if value is None:
        return None
    if not is_number(value) or value <= 0:
        raise FlowError(f"{expected}, above 0, not {value!r}.")
    return float(value)
