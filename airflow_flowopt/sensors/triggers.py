"""Waits in the triggerer for tasks of a run to end."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_flowopt.operators.check_in import count_unfinished

_POLL_SECONDS = 2


class TasksEndedTrigger(BaseTrigger):
    def __init__(self, dag_id: str, run_id: str, task_ids: list[str], map_index: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tasks: dict[str, Any] = {
            "dag_id": dag_id,
            "run_id": run_id,
            "task_ids": task_ids,
            "map_index": map_index,
        }

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", dict(self._tasks)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        from asgiref.sync import sync_to_async

        while await sync_to_async(count_unfinished)(**self._tasks):
            await asyncio.sleep(_POLL_SECONDS)
        yield TriggerEvent("ended")  # type: ignore[no-untyped-call]
