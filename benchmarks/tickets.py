"""Measures how much of the possible call rate the tickets example reaches under a scheduler."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from benchmarks.harness.client import Airflow
from benchmarks.harness.dag_files import EXAMPLES, as_written_twin, files_in
from benchmarks.harness.server import running_airflow
from dags_examples.tickets_service import Call, Service, make_tickets, serving

LATENCY = 0.05
CALLS_AT_ONCE = 32
POSSIBLE_RATE = CALLS_AT_ONCE / LATENCY
KNOWN_SHARE = 0.5
AN_EARLIER_DAY = "2020-01-01"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tickets", type=int, default=16_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    service = Service(make_tickets(options.tickets, unreadable_share=0), latency=LATENCY)
    dag_files = files_in(EXAMPLES, "tickets.py") | as_written_twin(EXAMPLES / "tickets.py")
    with serving(service) as connection, running_airflow(dag_files) as airflow:
        airflow.add_connection("ticket_model", connection)
        written_calls, written_rows = _run(airflow, service, "tickets_as_written")
        shares = []
        for _ in range(options.rounds):
            calls, rows = _run(airflow, service, "tickets")
            if not rows.equals(written_rows):
                raise SystemExit("The optimized flow wrote other rows than the written one.")
            ids = [call.ticket_id for call in calls]
            if len(set(ids)) < len(ids) or not set(ids) <= {c.ticket_id for c in written_calls}:
                raise SystemExit("The optimized flow made a call that the written one did not.")
            shares.append(_rate(calls) / POSSIBLE_RATE)
    print(f"\nMedian share of the possible call rate: {statistics.median(shares):.1%}.")
    print("Every run wrote the written flow's rows, and made no call that it did not make.")


def _run(airflow: Airflow, service: Service, dag_id: str) -> tuple[list[Call], pa.Table]:
    """One day's calls and rows, with the older tickets classified on an earlier day."""
    service.calls.clear()
    with tempfile.TemporaryDirectory() as folder:
        labels = Path(folder, "labels")
        labels.mkdir()
        known = pa.table({"ticket_id": range(int(len(service.tickets) * KNOWN_SHARE))})
        earlier = labels / f"{AN_EARLIER_DAY}.parquet"
        pyarrow.parquet.write_table(known, earlier)
        seconds = airflow.trigger(dag_id, {"folder": folder}).wait().seconds()
        (todays,) = set(labels.glob("*.parquet")) - {earlier}
        rows = pyarrow.parquet.read_table(todays).sort_by("ticket_id")
    calls = list(service.calls)
    print(
        f"{dag_id:<20}{len(calls):>7,} calls, {_rate(calls):.0f} of {POSSIBLE_RATE:.0f} a second, "
        f"{seconds:.1f} s from trigger to finish",
        flush=True,
    )
    return calls, rows


def _rate(calls: Sequence[Call]) -> float:
    """Calls a second as the service saw them, from the first request to the last answer."""
    return len(calls) / (max(c.ended for c in calls) - min(c.started for c in calls))


if __name__ == "__main__":
    main()
