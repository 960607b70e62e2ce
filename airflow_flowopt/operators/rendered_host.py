"""A host for an operator whose template fields Airflow has already rendered."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from airflow.sdk import DAG

from airflow_flowopt.operators.host import AirflowHost


class RenderedHost(AirflowHost):
    """A second rendering would run any Jinja that a parameter or a file's name holds."""

    def __init__(
        self,
        dag: DAG,
        context: Mapping[str, Any],
        log: Callable[[str], None],
        rendered: Collection[str],
    ) -> None:
        super().__init__(dag, context, log)
        self._rendered = rendered

    def text(self, template: str) -> str:
        return template if template in self._rendered else super().text(template)
