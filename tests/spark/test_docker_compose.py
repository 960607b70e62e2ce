"""The Compose file is valid, and says what the manual says. No container is started."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from airflow.sdk import Connection

from airflow_flowopt.engines.spark.cluster import cluster_of
from tests.servers import unavailable

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services():
    for command in (["docker-compose"], ["docker", "compose"]):
        is_there = shutil.which(command[0])
        if is_there and not subprocess.run([*command, "version"], capture_output=True).returncode:
            resolved = subprocess.check_output([*command, "config"], cwd=ROOT, text=True)
            return yaml.safe_load(resolved)["services"]
    return unavailable("Neither docker-compose nor docker compose is installed.")


def test_every_port_is_on_loopback(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    # Compose 1 gives a port as text.
    hosts = [p["host_ip"] if isinstance(p, dict) else p.split(":")[0] for p in ports]
    assert hosts == ["127.0.0.1"] * 3


def test_the_task_and_the_executors_share_the_store(services):
    settings = services["airflow"]["environment"]
    cluster = cluster_of(Connection.from_json(settings["AIRFLOW_CONN_SPARK_DEFAULT"], "spark"))
    assert cluster.url in services["spark-worker"]["command"]
    assert cluster.sees(settings["AIRFLOW__FLOWOPT__STORE"])
    for name in ("airflow", "spark-worker"):
        assert re.search(r'"shared:/shared|"target": "/shared"', json.dumps(services[name]))


def test_the_examples_have_their_connections(services):
    source = "".join(path.read_text() for path in (ROOT / "dags_examples").glob("*.py"))
    wanted = re.findall(r'(?:conn_id=|DATABASE = )"(\w+)"', source)
    assert wanted
    assert {f"AIRFLOW_CONN_{name.upper()}" for name in wanted} <= set(
        services["airflow"]["environment"]
    )
