"""Thin Airflow wrappers over the runtime."""
