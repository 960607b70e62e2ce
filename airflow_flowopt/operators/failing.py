"""How an operator fails on an error that its author can mend."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowException

from airflow_flowopt.model.errors import FlowError


@contextmanager
def failing_plainly(task: BaseOperator) -> Iterator[None]:
    """With the error's message, and no traceback through flowopt."""
    try:
        yield
    except FlowError as error:
        task.log.error("%s", error)
        raise AirflowException(str(error)) from None
