"""Input files as SQL, with types that fit every row."""

from airflow_flowopt.engines.duckdb.reading.scanning import Scan, scan

__all__ = ["Scan", "scan"]
