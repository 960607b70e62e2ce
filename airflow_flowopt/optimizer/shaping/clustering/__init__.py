"""Decides which tasks share one Airflow task, from their times and edges alone."""
