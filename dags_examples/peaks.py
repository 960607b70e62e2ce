"""When and where did unusually many people use their phones?

Written in the order that one would tell it: put each call in its hour and region, count the people
in each, keep the regions asked for, learn what is usual from the first weeks, and compare the rest
with that. The optimizer moves the region filter to the source, where PostgreSQL applies it before
any call is grouped or fetched. It is the running example of Doka et al., "Optimizing, Planning and
Executing Analytics Workflows over Multiple Engines".

    export AIRFLOW_CONN_POSTGRES_DEFAULT=postgres://user:password@localhost/database
    flowopt run dags_examples/peaks.py
    flowopt explain dags_examples/peaks.py
"""

import math

from airflow_flowopt import Flow, param, udf

DATABASE = "postgres_default"


@udf(pure=True)
def weight(ratio: float) -> int:
    """How often the usual density has doubled."""
    return math.floor(math.log2(ratio))


@udf()
def make_data(calls: int, seed: int) -> None:
    """Stands in for the network, which records the calls. Does nothing if they are there."""
    from airflow.providers.postgres.hooks.postgres import PostgresHook
    from peaks_data import ensure_data

    with PostgresHook(DATABASE).get_conn() as connection:
        ensure_data(connection, calls, seed)


flow = Flow(
    "peaks",
    schedule=None,
    tags=["flowopt", "example"],
    params={
        "calls": 200_000,
        "seed": 7,
        "regions": ["centre", "stadium"],
        "training_ends": "2024-01-15",
        "least_ratio": 2.0,
    },
)

data = flow.sink(make_data.bind(calls=param("calls"), seed=param("seed")))
calls = flow.read_table("peaks_calls", conn_id=DATABASE)
towers = flow.read_table("peaks_towers", conn_id=DATABASE)
data >> calls
data >> towers

densities = (
    calls.derive(day="CAST(started_at AS DATE)", hour="hour(started_at)")
    .join(towers, on="tower_id")
    .aggregate(by=["region", "day", "hour"], density="count(DISTINCT user_id)")
    .filter("region IN ({{ params.regions }})")
)
usual = densities.filter("day < DATE '{{ params.training_ends }}'").aggregate(
    by=["region", "hour"], expected="avg(density)"
)
(
    densities.filter("day >= DATE '{{ params.training_ends }}'")
    .join(usual, on=["region", "hour"])
    .derive(ratio="density / expected")
    .filter("ratio >= {{ params.least_ratio }}")
    .derive(weight=weight)
    .select("region", "day", "hour", "density", "weight")
    .write_table("peaks_events", conn_id=DATABASE, mode="replace")
)

dag = flow.to_dag()
