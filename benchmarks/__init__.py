"""Benchmarks, the demo, and the real-Airflow harness that they share with the tests."""
