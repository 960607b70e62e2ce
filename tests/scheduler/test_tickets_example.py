import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import pyarrow.parquet
import pytest

from benchmarks.harness.client import Run
from benchmarks.harness.command import flowopt
from benchmarks.harness.dag_files import EXAMPLES
from dags_examples.tickets_service import (
    REQUESTS,
    UNREADABLE,
    Call,
    Service,
    make_tickets,
    serving,
)

TICKETS = make_tickets(230)
FIRST_DAYS_TICKETS = 120
READABLE = [t for t in TICKETS if t["consent"] and t["text"] != UNREADABLE]
REFUSED = [t for t in TICKETS if t["consent"] and t["text"] == UNREADABLE]


@dataclass
class Day:
    run: Run
    calls: list[Call]
    labels: list[dict]
    rejects: list[dict]


@pytest.fixture(scope="module")
def service():
    return Service(tickets=[], burst=60)


@pytest.fixture(scope="module")
def connection(service):
    with serving(service) as fields:
        yield fields


@pytest.fixture(scope="module")
def days(airflow, service, connection, tmp_path_factory) -> list[Day]:
    """Two daily runs. On the second day the help desk lists the old tickets and new ones."""
    airflow.add_connection("ticket_model", connection)
    folder: Path = tmp_path_factory.mktemp("tickets")

    def run_day(date: str, tickets: list[dict]) -> Day:
        service.tickets, service.calls = tickets, []
        run = airflow.trigger("tickets", {"folder": str(folder)}, date=date).wait()
        labels = pyarrow.parquet.read_table(folder / "labels" / f"{date}.parquet")
        rejects = (folder / "rejects" / f"{date}.jsonl").read_text().splitlines()
        return Day(
            run,
            service.calls,
            labels.sort_by("ticket_id").to_pylist(),
            [json.loads(line) for line in rejects],
        )

    return [run_day("2026-01-01", TICKETS[:FIRST_DAYS_TICKETS]), run_day("2026-01-02", TICKETS)]


def label_of(ticket: dict) -> dict:
    (topic,) = (topic for topic, text in REQUESTS.items() if text[:12] == ticket["text"][:12])
    urgent = ticket["text"].endswith("urgent!")
    return {"ticket_id": ticket["ticket_id"], "topic": topic, "urgent": urgent}


def test_each_day_labels_its_new_tickets_in_spite_of_the_rate_limit(days):
    first, second = days
    assert any(call.status is HTTPStatus.TOO_MANY_REQUESTS for call in first.calls)
    assert first.labels == [label_of(t) for t in READABLE if t["ticket_id"] < FIRST_DAYS_TICKETS]
    assert second.labels == [label_of(t) for t in READABLE if t["ticket_id"] >= FIRST_DAYS_TICKETS]


def test_refused_tickets_are_written_out_with_the_reason(days):
    rejects = sorted(days[1].rejects, key=lambda row: row["ticket_id"])
    assert REFUSED
    assert rejects == [ticket | {"reason": "no readable text"} for ticket in REFUSED]


def test_the_model_sees_no_ticket_without_consent(days):
    seen = {call.ticket_id for day in days for call in day.calls}
    assert seen == {ticket["ticket_id"] for ticket in TICKETS if ticket["consent"]}
    assert len(seen) < len(TICKETS)


def test_no_ticket_is_paid_for_twice(days):
    paid = [call.ticket_id for day in days for call in day.calls if call.status is HTTPStatus.OK]
    assert sorted(paid) == [ticket["ticket_id"] for ticket in READABLE]


def test_the_token_reaches_no_log_plan_or_stored_file(airflow, days, service, connection, tmp_path):
    # A run that succeeds empties its part of the store, so one more is made to fail at its write.
    (tmp_path / "labels").write_text("a file where the folder should be")
    service.tickets, service.calls = TICKETS[:20], []
    failed = airflow.trigger("tickets", {"folder": str(tmp_path)}).wait("failed")

    logs = [path for run in (failed, *(day.run for day in days)) for path in run.log_files()]
    stored = [path for path in (airflow.home / "flowopt").rglob("*") if path.is_file()]
    explained = flowopt(
        airflow.home,
        *("explain", str(EXAMPLES / "tickets.py"), "--json"),
        environment={"AIRFLOW_CONN_TICKET_MODEL": json.dumps(connection)},
    )
    plans = [airflow.serialized_dag("tickets"), explained]

    assert service.calls
    assert logs
    assert any("tickets" in str(path.relative_to(airflow.home)) for path in stored)
    assert all("classify" in plan for plan in plans)
    assert [path for path in logs + stored if service.token.encode() in path.read_bytes()] == []
    assert not any(service.token in plan for plan in plans)
