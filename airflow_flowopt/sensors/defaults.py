"""Keeps an author's `default_args` from the tasks that end a flow."""

import inspect
from typing import Any

from airflow.sdk import TriggerRule

# Only what says where, as whom and in which runs the flow's tasks run.
_INHERITED = {
    *("queue", "executor", "executor_config", "run_as_user", "owner", "start_date", "end_date"),
    *("dag", "task_group", "params", "default_args"),
}


def airflows_own(*operators: Any) -> dict[str, Any]:
    """The arguments that overrule `default_args`, for a teardown of these classes."""
    defaults = {
        name: parameter.default
        for operator in operators
        for name, parameter in inspect.signature(operator.__init__).parameters.items()
        if parameter.default is not parameter.empty and name not in _INHERITED
    }
    teardown = TriggerRule.ALL_DONE_SETUP_SUCCESS
    return defaults | {"retries": 0, "execution_timeout": None, "trigger_rule": teardown}
