"""Orders a chain of jobs under precedence constraints."""

from airflow_flowopt.optimizer.sequencing.jobs import Job, price
from airflow_flowopt.optimizer.sequencing.search import best_order, ranked_orders

__all__ = ["Job", "best_order", "price", "ranked_orders"]
