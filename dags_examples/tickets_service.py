"""A local stand-in for a help desk and its classification model, with seeded, made-up tickets.

    python dags_examples/tickets_service.py

Like the real thing, it wants a bearer token, answers slowly, rate-limits, and refuses some tickets.
"""

import argparse
import json
import math
import os
import random
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

PAGE_SIZE = 100
PAUSE_SECONDS = 1
CONSENTING_SHARE = 0.8
REQUESTS = {
    "billing": "I was charged twice for order {order}. Please refund one of the payments.",
    "delivery": "The parcel for order {order} has not arrived, and tracking shows nothing.",
    "account": "I cannot log in to see order {order}; the reset link has expired.",
    "defect": "The kettle from order {order} leaks from the handle.",
}
KEYWORDS = {"refund": "billing", "parcel": "delivery", "log in": "account", "leaks": "defect"}
UNREADABLE = "(attachment only)"

Answer = tuple[HTTPStatus, Any]


def make_tickets(count: int, unreadable_share: float = 0.05) -> list[dict[str, Any]]:
    """A longer list starts with the tickets of a shorter one, as a help desk's does."""
    rng = random.Random(3)
    tickets = []
    for ticket_id in range(count):
        text = rng.choice(list(REQUESTS.values())).format(order=rng.randrange(100_000, 1_000_000))
        text += rng.choice(("", " Thanks.", " This is urgent!"))
        if rng.random() < unreadable_share:
            text = UNREADABLE
        consent = rng.random() < CONSENTING_SHARE
        tickets.append({"ticket_id": ticket_id, "text": text, "consent": consent})
    return tickets


@dataclass(frozen=True)
class Call:
    ticket_id: int
    status: HTTPStatus
    started: float
    ended: float


@dataclass
class Service:
    tickets: list[dict[str, Any]]
    latency: float = 0.05
    burst: float = math.inf
    """After this many answers, it says 429 for a second."""
    token: str = field(default_factory=secrets.token_hex)
    calls: list[Call] = field(default_factory=list)
    """Every request to the model, refused ones included."""
    _answered: int = 0
    _paused_until: float = 0.0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def page(self, number: int) -> Answer:
        return HTTPStatus.OK, self.tickets[number * PAGE_SIZE : (number + 1) * PAGE_SIZE]

    def classify(self, ticket_id: int, text: str) -> Answer:
        started = time.monotonic()
        status, body = self._label(text)
        self.calls.append(Call(ticket_id, status, started, time.monotonic()))
        return status, body

    def _label(self, text: str) -> Answer:
        topic = next((topic for word, topic in KEYWORDS.items() if word in text), None)
        if topic is None:
            return HTTPStatus.UNPROCESSABLE_ENTITY, {"error": "no readable text"}
        if not self._admits():
            return HTTPStatus.TOO_MANY_REQUESTS, {"error": "slow down"}
        time.sleep(self.latency)
        return HTTPStatus.OK, {"topic": topic, "urgent": "urgent" in text}

    def _admits(self) -> bool:
        with self._lock:
            now = time.monotonic()
            if self._answered >= self.burst:
                self._answered, self._paused_until = 0, now + PAUSE_SECONDS
            if now < self._paused_until:
                return False
            self._answered += 1
            return True


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # all of a client's connections open at the same moment
    service: Service


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # one packet an answer; a second one would wait for a delayed acknowledgement

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self._route(body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if status is HTTPStatus.TOO_MANY_REQUESTS:
            self.send_header("Retry-After", str(PAUSE_SECONDS))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def _route(self, body: bytes) -> Answer:
        service, url = self.server.service, urlsplit(self.path)
        if self.headers.get("Authorization") != f"Bearer {service.token}":
            return HTTPStatus.UNAUTHORIZED, {"error": "wrong token"}
        if url.path == "/tickets":
            return service.page(int(parse_qs(url.query).get("page", ["0"])[0]))
        if url.path == "/classify":
            return service.classify(**json.loads(body))
        return HTTPStatus.NOT_FOUND, {"error": "no such path"}

    def log_message(self, format: str, *args: Any) -> None:
        """`Service.calls` is the log."""


@contextmanager
def serving(service: Service, port: int = 0) -> Iterator[dict[str, Any]]:
    """Serves on loopback, and yields the fields of the Airflow connection that reaches it."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.service = service
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "conn_type": "http",
                "host": "127.0.0.1",
                "port": server.server_port,
                "password": service.token,
            }
        finally:
            server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description="A stand-in help desk and model.")
    parser.add_argument("--tickets", type=int, default=500)
    parser.add_argument("--port", type=int, default=0, help="by default, a free one")
    options = parser.parse_args()
    service = Service(make_tickets(options.tickets), burst=200)
    service.token = os.environ.get("TICKETS_TOKEN") or service.token
    with serving(service, options.port) as connection, suppress(KeyboardInterrupt):
        print("Serving until Ctrl-C. Where the flow runs:")
        print(f"export AIRFLOW_CONN_TICKET_MODEL='{json.dumps(connection)}'", flush=True)
        threading.Event().wait()
    print(f"\nThe model was called {len(service.calls)} times.")


if __name__ == "__main__":
    main()
