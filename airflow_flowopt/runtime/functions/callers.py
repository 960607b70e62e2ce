"""Chooses what puts rows through a function."""

from airflow_flowopt.model.function import Function
from airflow_flowopt.runtime.functions.implementation import Implementation
from airflow_flowopt.runtime.functions.ledger import Ledger
from airflow_flowopt.runtime.functions.rows import RowCaller
from airflow_flowopt.runtime.functions.table_callers import GroupCaller, RowWiseTableCaller
from airflow_flowopt.runtime.host import Host


def caller_for(
    function: Function,
    implementation: Implementation,
    host: Host,
    workers: int,
    *,
    step: str | None = None,
    ledger: Ledger | None = None,
) -> RowCaller:
    caller = RowCaller
    if implementation.takes_table:
        caller = RowWiseTableCaller if function.group_by is None else GroupCaller
    return caller(function, implementation, host, workers, step=step, ledger=ledger)
