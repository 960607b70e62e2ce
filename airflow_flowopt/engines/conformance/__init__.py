"""Holds an engine against DuckDB. It needs no test framework: each check gives its complaints.

with bench(MyEngine, Site("mine", "my_conn_id"), connection=get_connection) as tried:
    assert not tried.nodes()
    assert not tried.entries(MY_DIALECT)
"""

from airflow_flowopt.engines.conformance.bench import Bench, bench

__all__ = ["Bench", "bench"]
