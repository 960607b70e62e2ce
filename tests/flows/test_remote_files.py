"""Reads from a web server that wants a token, and from object storage."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from airflow.sdk.io import attach
from fsspec.implementations.memory import MemoryFileSystem

from airflow_flowopt import FlowError

TOKEN = "a-token-for-the-export"


class Export(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.body = gzip.compress(b"id,code\n1,007\n")
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def port(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Export) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        connection = {"conn_type": "http", "host": "127.0.0.1", "port": server.server_port}
        monkeypatch.setenv("AIRFLOW_CONN_EXPORT", json.dumps(connection | {"password": TOKEN}))
        monkeypatch.setenv("AIRFLOW_CONN_WRONG", json.dumps(connection | {"password": "x" * 9}))
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("url", ["/export?day={{ ds }}", "http://127.0.0.1:PORT/export"])
def test_a_url_with_no_suffix_is_read_through_a_connection(here, port, url):
    options = {"conn_id": "export", "format": "csv", "compression": "gzip"}
    assert here.both_ways(here.flow().read(url.replace("PORT", str(port)), **options)) == [
        (1, "007")
    ]
    kept = [path.read_text() for path in (here.folder / "store").rglob("*.json")]
    assert kept
    assert not any(TOKEN in text for text in kept + here.log)


@pytest.mark.parametrize(
    ("host", "conn_id", "message"),
    [
        ("127.0.0.1", "wrong", "401"),
        ("127.0.0.1", "absent", "connection 'absent'"),
        ("localhost", "export", "credentials are not sent"),
    ],
)
def test_a_refusal_names_its_cause(here, port, host, conn_id, message):
    rows = here.flow().read(f"http://{host}:{port}/export", conn_id=conn_id, format="csv")
    with pytest.raises(FlowError, match=f"Step 'read_export'.*{message}"):
        here.result(rows)


def test_a_secret_in_a_path_is_masked(here, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_API_TOKEN", "opensesame")
    with pytest.raises(FlowError, match=r"no file '.*/\*\*\*/a.csv'"):
        here.result(here.flow().read("{{ var.value.api_token }}/a.csv"))


def test_sources_targets_and_the_store_may_all_be_object_storage(here):
    storage = attach("memory", fs=MemoryFileSystem()).fs
    storage.pipe("/bucket/in/a.csv", b"n\n1\n2\n")
    flow = here.flow()
    flow.read("memory://bucket/in/*.csv").filter("n > 1").write("memory://bucket/out/b.csv")
    here.run(flow, as_written=True, store="memory://bucket/store")
    assert storage.cat("/bucket/out/b.csv") == b"n\n2\n"
    storage.rm("/bucket", recursive=True)
