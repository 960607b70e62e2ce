"""Rewrites the DAGs that people already have. Every Airflow process imports this: keep it empty."""
