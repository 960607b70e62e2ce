"""Brings the recovery policies to an Airflow task."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk.definitions.retry_policy import RetryDecision, RetryPolicy

from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.operators import settings
from airflow_flowopt.runtime.policies.recovering import Recovering

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

    from airflow_flowopt.runtime.host import Host


class PolicyOfTheFile(RetryPolicy):
    """Tells Airflow what the policies made of the failure. Where they are silent, the author's."""

    def __init__(self, recovering: Recovering, authors: RetryPolicy | None) -> None:
        self._recovering, self._authors = recovering, authors

    def evaluate(
        self,
        exception: BaseException,
        try_number: int,
        max_tries: int,
        context: Context | None = None,
    ) -> RetryDecision:
        verdict = self._recovering.last_word(exception)
        if verdict.action == "fail":
            return RetryDecision.fail(verdict.reason)
        if verdict.action == "later":
            # The rule has done the counting. A reschedule uses none of the task's own retries.
            allowed = (self._recovering.reschedules or 0) + 1
            return RetryDecision.reschedule(
                timedelta(seconds=verdict.delay), max_reschedules=allowed, reason=verdict.reason
            )
        if self._authors:
            return self._authors.evaluate(exception, try_number, max_tries, context)
        return RetryDecision.default()


def recovering(
    task: BaseOperator,
    context: Mapping[str, Any],
    host: Host,
    flow: FlowSpec,
    base: str,
    *,
    is_transfer: bool,
) -> Recovering:
    """Airflow asks the running task for its retry policy, so no serialized DAG need hold one."""
    reschedules = context.get("task_reschedule_count")
    found = Recovering(
        flow, base, task.task_id, is_transfer, host, settings.recovery_policies, reschedules
    )
    task.retry_policy = PolicyOfTheFile(found, task.retry_policy)
    return found
