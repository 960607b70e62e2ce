"""One customer report, as steps and as a query, on dbt Labs' jaffle shop data."""

import csv
from datetime import date
from pathlib import Path

import pytest

from airflow_flowopt import udf

DATA = Path(__file__).parents[3] / "shared" / "data" / "jaffle_shop"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the jaffle shop's data is not here")

REPORT = """
with paid as (select order_id, sum({dollars}) as dollars from payments group by order_id),
history as (
    select user_id, min(order_date) as first, max(order_date) as latest, count(*) as orders,
        sum(dollars) as spent
    from orders left join paid on orders.id = paid.order_id
    group by user_id
)
select id, first_name, first, latest, coalesce(orders, 0) as orders, spent
from customers left join history on id = user_id
order by id
"""


@udf(pure=True)
def in_dollars(cents: int) -> float:
    return cents / 100


def expected():
    customers, orders, payments = (
        list(csv.DictReader((DATA / f"raw_{name}.csv").read_text().splitlines()))
        for name in ("customers", "orders", "payments")
    )
    rows = []
    for customer in customers:
        days = {
            order["id"]: date.fromisoformat(order["order_date"])
            for order in orders
            if order["user_id"] == customer["id"]
        }
        cents = [int(payment["amount"]) for payment in payments if payment["order_id"] in days]
        span = min(days.values(), default=None), max(days.values(), default=None)
        spent = sum(cents) / 100 if cents else None
        rows.append((int(customer["id"]), customer["first_name"], *span, len(days), spent))
    assert rows[0][-2:] == (2, 33)
    assert sum(row[-2] == 0 for row in rows) == 38
    return rows


def tables(flow):
    return {n: flow.read(DATA / f"raw_{n}.csv") for n in ("customers", "orders", "payments")}


def test_the_report_as_steps(here):
    customers, orders, payments = tables(here.flow()).values()
    paid = payments.aggregate(by="order_id", dollars="sum(amount / 100)")
    history = orders.join(paid, on={"id": "order_id"}, how="left").aggregate(
        by="user_id",
        first="min(order_date)",
        latest="max(order_date)",
        orders="count(*)",
        spent="sum(dollars)",
    )
    report = (
        customers.join(history, on={"id": "user_id"}, how="left")
        .derive(orders="coalesce(orders, 0)")
        .select("id", "first_name", "first", "latest", "orders", "spent")
        .sort("id")
    )
    assert here.result(report) == expected()


@pytest.mark.parametrize("dollars", ["amount / 100", "in_dollars(amount)"])
def test_the_report_as_one_query(here, dollars):
    flow = here.flow()
    assert here.both_ways(flow.sql(REPORT.format(dollars=dollars), **tables(flow))) == expected()
    assert ("sql.join" in here.explain(flow)["order"]) == ("in_dollars" in dollars)
