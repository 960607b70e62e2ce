"""Gives Airflow a DAG for each YAML flow in this folder."""

from airflow_flowopt import load_dags

load_dags()
