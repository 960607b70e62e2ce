"""An empty task between a flow's last tasks and its sensor.

Airflow judges a run by its leaves, and a task whose only followers are plain teardowns is still
one. The sensor is no plain teardown, since it must be able to fail a run. Were it to follow the
last tasks directly, a run would stay green when one of them is cleared alone and then fails.
"""

from typing import Any

from airflow.sdk import BaseOperator

from airflow_flowopt.sensors.defaults import airflows_own

GATE_ID = "flowopt_ended"
_DEFAULTS = airflows_own(BaseOperator)


class FlowEnded(BaseOperator):
    """The scheduler marks it as done, with no worker."""

    inherits_from_empty_operator = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**_DEFAULTS, **kwargs})
        self.as_teardown()

    def execute(self, context: Any) -> None:
        """A worker gets here only if a cluster policy has given the task a callback."""
