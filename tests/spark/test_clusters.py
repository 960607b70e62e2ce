"""Work on a standalone master and through Spark Connect, and what is said when they cannot."""

import os
import re
import sys
import time
from collections import Counter

import pytest

from airflow_flowopt import FlowError, udf
from tests.servers.spark import release
from tests.spark.examples import NAMES, SMALL
from tests.spark.support import fallbacks, note, noted, on_spark, steps_on_spark


def whereabouts(calls, together=1):
    @udf(pure=True, cost=10.0)
    def worker(n: int) -> str:
        note(calls, f"{n} {(own := os.environ['FLOWOPT_TEST_WORKER'])}")
        # So that the first executor cannot take every partition.
        deadline = time.monotonic() + 60
        while len({line.split()[1] for line in noted(calls)}) < together:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return own

    return worker


def test_both_workers_call_the_function_and_read_a_shared_source(here, master, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", master.connection(shared=[str(here.folder)]))
    flow, calls = here.flow(engines={"spark": "cluster"}), here.folder / "calls"
    rows = here.table(flow, n=list(range(100, 0, -1))).derive(at=whereabouts(calls, together=2))
    numbers, workers = zip(*here.result(rows), strict=True)
    assert numbers == tuple(range(100, 0, -1))
    assert set(workers) == {"0", "1"}
    assert len(noted(calls)) == 100
    assert {"read_input", "worker"} <= steps_on_spark(here.log)
    assert not list((here.folder / "store").rglob("spark-*"))
    unshared = here.table(on_spark(here), n=[1]).limit(1)
    unshared.write("out.parquet")
    assert "lists as 'shared'" in here.reasons(unshared.flow, "read_input")


@pytest.mark.parametrize("name", NAMES)
def test_every_example_on_a_master_with_two_workers(agrees, master, name):
    assert ("spark: Spark at spark://" in agrees(name, "spark")) == bool(SMALL[name][1])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/self")
def test_a_folder_that_executors_do_not_share_is_named(here, master, monkeypatch):
    # One name for another folder in each process, as /tmp is on each machine.
    monkeypatch.chdir(here.folder)
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", master.connection(folder="/proc/self/cwd/x"))
    with pytest.raises(FlowError, match=r"must all read and write '/proc/self/cwd/x'.*\] store"):
        here.result(here.table(on_spark(here), n=[1]).filter("n > 0"))


def test_the_plan_sizes_the_application_which_ends_with_its_stage(here, master_server, monkeypatch):
    release()
    connection = master_server.connection(executors=1, executor_memory="700m")
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", connection)
    before = len((master_server.home / "master.out").read_text())
    assert here.result(here.table(on_spark(here), n=[1, 2]).filter("n > 1")) == [(2,)]
    assert "1 executor of 700 MiB" in "\n".join(here.log)
    assert (master_server.home / "master.out").read_text()[before:].count("Launching executor") == 1
    launches = (file.read_text() for file in master_server.home.glob("worker-*.out"))
    assert re.search(r"-Xmx700M", "".join(launches))
    from pyspark import SparkContext

    assert SparkContext._active_spark_context is None


def test_a_cluster_without_room_does_not_hang_the_task(here, master_server, monkeypatch):
    release()
    connection = master_server.connection(executor_cores=64, wait=1)
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", connection)
    with pytest.raises(FlowError, match=r"No executor of Spark at spark://\S+ started within 1 s"):
        here.result(here.table(on_spark(here), n=[1]).filter("n > 0"))


def test_through_spark_connect(here, connect, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", connect.connection())
    flow, calls = on_spark(here), here.folder / "calls"
    rows = here.table(flow, n=[3, 1, 2, 1]).derive(at=whereabouts(calls))
    rows.filter("n > 5").write("none.parquet")
    # Spark must leave this text to DuckDB, and the task must understand it.
    here.table(flow, "texts", x=["1e1"]).derive(n="x::INTEGER").write("cast.parquet")
    assert here.result(rows.sort("n desc")) == [(n, "connect") for n in (3, 2, 1, 1)]
    assert Counter(noted(calls)) == Counter(f"{n} connect" for n in (1, 2, 3))
    assert (here.rows("none"), here.rows("cast")) == ([], [("1e1", 10)])
    (fallback,) = fallbacks(here.log)
    assert "derive_n" in fallback and "1e1" not in fallback
    assert "SPARK_CONNECT_MODE_ENABLED" not in os.environ


def test_a_bucket_that_spark_cannot_open_is_named(here, connect, s3, monkeypatch):
    """PySpark comes without a connector for S3."""
    monkeypatch.setenv("AIRFLOW_CONN_SPARK_DEFAULT", connect.connection())
    step = here.table(on_spark(here), n=[1]).filter("n > 0")
    with pytest.raises(FlowError, match=r"must all read and write 's3://.*S3AFileSystem"):
        here.result(step, store=s3.url("store"))
