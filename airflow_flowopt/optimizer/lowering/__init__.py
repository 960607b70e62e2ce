"""Turns written steps into a graph of primitive operators over slots."""

from airflow_flowopt.optimizer.lowering.builder import Catalog, Table
from airflow_flowopt.optimizer.lowering.steps import SPLIT_CONDITIONS, SPLIT_QUERIES, lower

__all__ = ["SPLIT_CONDITIONS", "SPLIT_QUERIES", "Catalog", "Table", "lower"]
