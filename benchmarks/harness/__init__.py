"""Runs DAGs under real Airflow components, for the tests, the demo and the benchmarks."""
