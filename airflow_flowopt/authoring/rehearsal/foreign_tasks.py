"""What runs in place of an Airflow operator."""

import inspect
from collections.abc import Mapping
from typing import Any

from airflow.sdk import BaseOperator

from airflow_flowopt.operators.foreign import Recipe


class _StandIn(BaseOperator):
    template_fields = ("arguments",)
    shallow_copy_attrs = ("stub",)

    def __init__(self, *, stub: object, arguments: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(multiple_outputs=True, **kwargs)
        self.stub, self.arguments = stub, arguments

    def execute(self, context: object) -> object:
        return self.stub(**self.arguments) if callable(self.stub) else self.stub


def stand_in(recipe: Recipe, stub: object = None) -> Recipe:
    """A task that only returns a value. A callable gets those of the arguments that it names."""
    named = inspect.signature(stub).parameters if callable(stub) else ()
    arguments = {name: value for name, value in recipe.arguments.items() if name in named}
    # A hook in the DAG's `default_args` is the author's code too.
    return Recipe(_StandIn, {"stub": stub, "arguments": arguments, "pre_execute": None})
