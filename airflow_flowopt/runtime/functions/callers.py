"""Chooses what puts rows through a function."""

from airflow_flowopt.runtime.functions.rows import RowCaller

caller_for = RowCaller
