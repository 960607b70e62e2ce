"""How much of a region's revenue reached its customers late, by nation, month and way of shipping?

The tables are those of TPC-H. The query is not one of that benchmark's.
"""

from airflow_flowopt import Flow

DATABASE = "postgres_default"

flow = Flow(
    "tpch",
    schedule=None,
    params={"region": "EUROPE", "first_day": "1994-01-01", "last_day": "1995-12-31"},
)
lines, orders, customers, nations, regions = (
    flow.read_table(name, conn_id=DATABASE)
    for name in ("lineitem", "orders", "customer", "nation", "region")
)
(
    lines.derive(
        revenue="l_extendedprice * (1 - l_discount)", is_late="l_receiptdate > l_commitdate"
    )
    .join(orders, on={"l_orderkey": "o_orderkey"})
    .join(customers, on={"o_custkey": "c_custkey"})
    .join(nations, on={"c_nationkey": "n_nationkey"})
    .join(regions, on={"n_regionkey": "r_regionkey"})
    .derive(month="CAST(date_trunc('month', o_orderdate) AS DATE)")
    .filter("r_name = '{{ params.region }}'")
    .filter("o_orderdate BETWEEN DATE '{{ params.first_day }}' AND DATE '{{ params.last_day }}'")
    .aggregate(
        by=["n_name", "month", "l_shipmode"],
        lines="count(*)",
        revenue="sum(revenue)",
        late_revenue="sum(CASE WHEN is_late THEN revenue ELSE 0 END)",
    )
    .rename(nation="n_name", shipped_by="l_shipmode")
    .write_table("late_revenue", conn_id=DATABASE, mode="replace")
)

dag = flow.to_dag()
