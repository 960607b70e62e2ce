"""The flows of `benchmarks.placement`. None has a hint."""

from airflow_flowopt import Flow

SETTINGS = {"params": {"folder": "."}}

rollup = Flow("rollup", **SETTINGS)
(
    rollup.read_table("sales", conn_id="db")
    .filter("day < 180")
    .aggregate(by="shop", sales="count(*)", cents="sum(cents)")
    .write_table("totals", conn_id="db", mode="replace")
)

customers = Flow("customers", **SETTINGS)
(
    customers.read_table("sales", conn_id="db")
    .distinct(on=["customer", "product"], order_by=["day desc", "id"])
    .select("customer", "product", "cents")
    .write("{{ params.folder }}/customers.parquet")
)

# The filter is best done at the source, and the pairs that follow are best made in DuckDB.
mixed = Flow("mixed", **SETTINGS)
one_shop = mixed.read_table("sales", conn_id="db").filter("shop = 7")
(
    one_shop.join(one_shop, on="product", suffix="_other")
    .filter("day < day_other AND customer <> customer_other")
    .aggregate(by="product", pairs="count(*)", rise="max(cents_other - cents)")
    .write("{{ params.folder }}/mixed.parquet")
)
