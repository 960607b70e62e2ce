"""An S3 server on loopback: moto's, in this process, where it can be watched and disturbed."""

import json
import logging
import os
import threading
from dataclasses import dataclass
from uuid import uuid4

LOOPBACK = "127.0.0.1"
KEY_ID, SECRET = "an-invented-key-id", "an-invented-secret-key"
CONN_ID = "lake"


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    """/bucket/key"""
    query: str
    sent: int
    """The bytes of the answer."""


class S3Server:
    """Its objects and its port outlast `stop()`."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port, self.requests = 0, []
        self.disturb = None
        """Called with each request and a function that answers it. It gives a werkzeug response."""
        self._moto, self._server = create_backend_app("s3"), None

    def start(self):
        from werkzeug.serving import make_server
        from werkzeug.wrappers import Request as Incoming

        if self._server is None:
            self._server = make_server(LOOPBACK, self.port, Incoming.application(self._serve), True)
            self.port = self._server.server_port
            threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        """From now on, connections are refused."""
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()

    @property
    def endpoint(self):
        return f"http://{LOOPBACK}:{self.port}"

    def connection(self):
        """As Airflow's REST API takes it. The client gives up at once, and leaves retries to us."""
        client = {"retries": {"total_max_attempts": 1}, "connect_timeout": 10}
        extra = {"endpoint_url": self.endpoint, "region_name": "us-east-1", "config_kwargs": client}
        fields = {"conn_type": "aws", "login": KEY_ID, "password": SECRET}
        return fields | {"extra": json.dumps(extra)}

    def environment(self):
        """The connection, and what keeps any client that lacks it from looking elsewhere."""
        return {
            f"AIRFLOW_CONN_{CONN_ID.upper()}": json.dumps(self.connection()),
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": LOOPBACK,
            "no_proxy": LOOPBACK,
        }

    def new_bucket(self):
        return Bucket(self)

    def _serve(self, request):
        from werkzeug.wrappers import Response

        def answer():
            return Response.from_app(self._moto, request.environ, buffered=True)

        response = self.disturb(request, answer) if self.disturb else answer()
        sent = 0 if request.method == "HEAD" else len(response.get_data())
        self.requests.append(
            Request(request.method, request.path, request.query_string.decode(), sent)
        )
        return response


class Bucket:
    """Read and written in moto's memory: no request is made, and the server may be stopped."""

    def __init__(self, server):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.server, self.name = server, f"bucket-{uuid4().hex[:12]}"
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._bucket = self._backend.create_bucket(self.name, "us-east-1")

    def url(self, key=""):
        """With the connection's id in it, which serves for paths and for [flowopt] store."""
        return f"s3://{CONN_ID}@{self.name}/{key}"

    def put(self, key, content):
        self._backend.put_object(self.name, key, content)

    def get(self, key):
        found = self._backend.get_object(self.name, key)
        return None if found is None else found.value

    def delete(self, key):
        self._backend.delete_object(self.name, key)

    def keys(self, prefix=""):
        return sorted(key for key in self._bucket.keys if key.startswith(prefix))

    def unfinished_uploads(self):
        return len(self._bucket.multiparts)

    def requests(self, method, key):
        path = f"/{self.name}/{key}"
        return [r for r in self.server.requests if (r.method, r.path) == (method, path)]
