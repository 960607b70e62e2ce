"""Orders a chain of jobs under precedence constraints."""

from airflow_flowopt.optimizer.sequencing.jobs import Job, price
from airflow_flowopt.optimizer.sequencing.search import (
    ALWAYS_EXACT,
    best_order,
    ranked_orders,
    rough_order,
)

__all__ = ["ALWAYS_EXACT", "Job", "best_order", "price", "ranked_orders", "rough_order"]
