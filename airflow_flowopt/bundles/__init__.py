"""A DAG bundle whose versions hold code and plan together."""

from airflow_flowopt.bundles.bundle import PlannedDagBundle

__all__ = ["PlannedDagBundle"]
