import pytest
from airflow.sdk import Connection

from airflow_flowopt.engines.spark.cluster import cluster_of
from airflow_flowopt.model.placement import Site
from benchmarks.harness.waiting import wait_until
from tests.servers.spark import connect_server, hold, local_spark, release, standalone_master
from tests.spark.examples import SMALL, outputs
from tests.spark.support import fallbacks, steps_on_spark

_ON_DUCKDB = {}


def pytest_itemcollected(item):
    if {"spark", "master_server", "connect"} & set(getattr(item, "fixturenames", ())):
        item.add_marker(pytest.mark.spark)


@pytest.fixture
def spark():
    return local_spark()


@pytest.fixture(scope="module")
def master_server():
    with standalone_master() as server:
        yield server
        release()


@pytest.fixture
def master(master_server, monkeypatch):
    """As `spark_default`, with a session on both workers that lasts from test to test."""
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", fields := master_server.connection())
    cluster = cluster_of(Connection.from_json(fields, "spark_default"))
    session = hold(cluster, Site("spark", degree=2))
    executors = session.sparkContext._jsc.sc().getExecutorMemoryStatus
    wait_until(lambda: executors().size() == 3, "two executors beside the driver", interval=0.1)
    return master_server


@pytest.fixture(scope="module")
def connect():
    with connect_server() as server:
        yield server


@pytest.fixture
def agrees(here, monkeypatch, request):
    """Runs an example, compares it with DuckDB's run, and gives its log."""

    def compared(name, engine):
        database = request.getfixturevalue("postgres") if name == "peaks" else None
        if name not in _ON_DUCKDB:
            _ON_DUCKDB[name] = outputs(name, "duckdb", here.folder, database, monkeypatch)[0]
        found, log = outputs(name, engine, here.folder, database, monkeypatch)
        assert found == _ON_DUCKDB[name]
        assert not fallbacks(log)
        assert engine != "spark" or SMALL[name][1] <= steps_on_spark(log)
        return "\n".join(log)

    return compared
