"""Chooses what puts rows through a function."""

from airflow_flowopt.model.function import Function
from airflow_flowopt.runtime.functions.implementation import Implementation
from airflow_flowopt.runtime.functions.rows import RowCaller
from airflow_flowopt.runtime.functions.table_callers import GroupCaller, RowWiseTableCaller


def caller_class(function: Function, implementation: Implementation) -> type[RowCaller]:
    if not implementation.takes_table:
        return RowCaller
    return RowWiseTableCaller if function.group_by is None else GroupCaller
