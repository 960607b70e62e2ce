"""Classifies new support tickets through a paid model, where the customer has consented.

As written, the flow classifies every consenting ticket and then drops those of earlier days. The
optimizer drops them first, which spares their calls. It never moves the call ahead of the consent
filter, because an external function sees no row that it would not see as written.

    python dags_examples/tickets_service.py  # prints the connection to export
    flowopt run dags_examples/tickets.py --date 2026-01-01
"""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from airflow_flowopt import Flow, param, resource, udf

CALLS_AT_ONCE = 32


@dataclass
class Ticket:
    ticket_id: int
    text: str
    consent: bool


@dataclass
class Known:
    ticket_id: int


@dataclass
class Label:
    topic: str | None = None
    urgent: bool | None = None
    reason: str | None = None
    """Why the model refused the ticket, if it did."""


def make_client(connection: Any) -> httpx.Client:
    return httpx.Client(
        base_url=f"{connection.schema or 'http'}://{connection.host}:{connection.port}",
        headers={"Authorization": f"Bearer {connection.password}"},
        limits=httpx.Limits(max_keepalive_connections=CALLS_AT_ONCE),
    )


@udf()
def open_tickets(client: httpx.Client) -> Iterator[Ticket]:
    for page in itertools.count():
        tickets = client.get("/tickets", params={"page": page}).raise_for_status().json()
        if not tickets:
            return
        yield from (Ticket(**ticket) for ticket in tickets)


@udf()
def classified_earlier(folder: str, day: str) -> Iterator[Known]:
    """Leaves out the day's own file, so that running a day again gives the same result."""
    import pyarrow.parquet

    for path in Path(folder, "labels").glob("*.parquet"):
        if path.stem < day:
            ids = pyarrow.parquet.read_table(path, columns=["ticket_id"])["ticket_id"]
            yield from map(Known, ids.to_pylist())


@udf(
    external=True,
    concurrency=CALLS_AT_ONCE,
    rate_limit=1000,
    price=0.0004,
    max_calls=50_000,
    retries=4,
    timeout=30,
)
def classify(ticket_id: int, text: str, client: httpx.Client) -> Label:
    answer = client.post("/classify", json={"ticket_id": ticket_id, "text": text})
    # A refusal is returned, not raised into `on_error="reject"`. Rejects that are kept or counted
    # must be those of the written flow, so every old ticket would have to be sent again.
    if answer.status_code == httpx.codes.UNPROCESSABLE_ENTITY:
        return Label(reason=answer.json()["error"])
    return Label(**answer.raise_for_status().json())  # a 429's Retry-After sets the back-off


flow = Flow(
    "tickets",
    schedule="@daily",
    tags=["flowopt", "example"],
    params={"folder": str(Path(tempfile.gettempdir()) / "flowopt-tickets")},
)
client = resource(make_client, conn_id="ticket_model")

known = flow.source(classified_earlier.bind(folder=param("folder"), day="{{ ds }}"))
new = (
    flow.source(open_tickets.bind(client=client))
    .filter("consent")
    .derive(classify.bind(client=client))
    .join(known, on="ticket_id", how="anti")
)
labels = new.filter("reason is null").select("ticket_id", "topic", "urgent")
labels.write("{{ params.folder }}/labels/{{ ds }}.parquet")
rejects = new.filter("reason is not null").drop("topic", "urgent")
rejects.write("{{ params.folder }}/rejects/{{ ds }}.jsonl")

dag = flow.to_dag()
