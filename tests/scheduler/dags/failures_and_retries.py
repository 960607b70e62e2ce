"""Flows whose functions raise."""

from datetime import timedelta

from scratch_folder import NUMBERS, OUTPUT, PARAMS, note

from airflow_flowopt import Flow, param, udf


@udf(pure=True)
def inverse_gap(n: int) -> float:
    return 1 / (n - 4)


failing = Flow("failing_row", params=PARAMS)
failing.read(NUMBERS).derive(gap=inverse_gap).filter("gap > 0").write(OUTPUT)
failing_dag = failing.to_dag()


@udf()
def send_invoice(n: int, folder: str) -> int:
    """Returns the invoice's serial number, which a repeated call would change."""
    return note(folder, "invoices", n)


@udf()
def fail_first_time(n: int, folder: str) -> int:
    if note(folder, "attempts", n) == 1:
        raise ConnectionError("the ledger is not reachable")
    return n


retried = Flow(
    "retried", params=PARAMS, default_args={"retries": 1, "retry_delay": timedelta(seconds=0)}
)
(
    retried.read(NUMBERS)
    .derive(invoice=send_invoice.bind(folder=param("folder")))
    .derive(booked=fail_first_time.bind(folder=param("folder")))
    .select("n", "invoice")
    .write(OUTPUT)
)
retried_dag = retried.to_dag()
