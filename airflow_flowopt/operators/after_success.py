"""Work that must wait until Airflow has recorded a task's success.

Until then the task can still be killed and retried, and a retry needs what the store holds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Chore:
    do: Callable[[], None]

    def __call__(self, context: Any) -> None:
        self.do()


def after_success(task: Any, chore: Callable[[], None]) -> None:
    """`task` is the running copy. Chores go in turn, ahead of the author's own callbacks."""
    callbacks = [*task.on_success_callback, _Chore(chore)]
    task.on_success_callback = sorted(callbacks, key=lambda one: not isinstance(one, _Chore))
