"""The daily flow as hand-written Airflow DAGs."""

from pathlib import Path
from typing import Any

from airflow.sdk import DAG, task
from polars_steps import report_in, task_a_step
from spark_functions import local_spark

KEYS = ["hour", "country", "category", "segment"]
SOLD = ["paid", "shipped"]
FAULT = "An order has no price, or an impossible discount."


def read_orders(_: None, folder: Path) -> Any:
    import polars as pl

    return pl.scan_csv(folder / "orders.csv", schema_overrides={"ordered_at": pl.Datetime})


def drop_reference(orders: Any, _: Path) -> Any:
    return orders.drop("reference")


def clean_status(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.with_columns(pl.col("status").str.strip_chars(" ").str.to_lowercase())


def keep_sold(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.filter(pl.col("status").is_in(SOLD))


def clean_country(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.with_columns(pl.col("country").str.strip_chars(" ").str.to_uppercase())


def fill_discount(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.with_columns(pl.col("discount").fill_null(0))


def drop_returns(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.filter(pl.col("quantity") > 0)


def add_cents(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.with_columns(cents=(pl.col("unit_price") * 100).round().cast(pl.Int64))


def check(orders: Any, _: Path) -> Any:
    """Inside the lazy query, so that the file is read once."""
    import polars as pl

    def passed(holds: pl.Series) -> pl.Series:
        if not holds.all():
            raise ValueError(FAULT)
        return holds

    holds = ((pl.col("cents") > 0) & pl.col("discount").is_between(0, 100)).fill_null(False)
    return orders.filter(holds.map_batches(passed, pl.Boolean, is_elementwise=True))


def add_revenue(orders: Any, _: Path) -> Any:
    import polars as pl

    full = pl.col("quantity") * pl.col("cents")
    return orders.with_columns(revenue=full * (100 - pl.col("discount")) // 100)


def add_hour(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.with_columns(hour=pl.col("ordered_at").dt.hour())


def join_products(orders: Any, folder: Path) -> Any:
    import polars as pl

    return orders.join(pl.scan_csv(folder / "products.csv"), on="product_id")


def add_margin(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.with_columns(margin=pl.col("revenue") - pl.col("quantity") * pl.col("cost_cents"))


def join_customers(orders: Any, folder: Path) -> Any:
    import polars as pl

    return orders.join(pl.scan_csv(folder / "customers.csv"), on="customer_id")


def drop_staff(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.filter(~pl.col("is_staff"))


def total(orders: Any, _: Path) -> Any:
    import polars as pl

    return orders.group_by(KEYS).agg(pl.len().alias("orders"), pl.sum("revenue", "margin"))


def sort(totals: Any, _: Path) -> Any:
    return totals.sort(KEYS)


STEPS = (
    *(read_orders, drop_reference, clean_status, keep_sold, clean_country, fill_discount),
    *(drop_returns, add_cents, check, add_revenue, add_hour, join_products, add_margin),
    *(join_customers, drop_staff, total, sort),
)


def on_polars(params: Any = None) -> None:
    folder, rows = Path(params["folder"]), None
    for step in STEPS:
        rows = step(rows, folder)
    rows.sink_parquet(report_in(folder))


def run_query(query: str, folder: str) -> None:
    import duckdb

    paths = {name: f"{folder}/{name}.csv" for name in ("orders", "products", "customers")}
    duckdb.execute(f"COPY ({query}) TO $report", {**paths, "report": report_in(folder)})


def on_duckdb(params: Any = None) -> None:
    query = f"""
        WITH cleaned AS (
            SELECT * EXCLUDE (reference) REPLACE (lower(trim(status)) AS status)
            FROM read_csv($orders)),
        sold AS (
            SELECT * REPLACE (upper(trim(country)) AS country, coalesce(discount, 0) AS discount)
            FROM cleaned WHERE status IN ('paid', 'shipped')),
        priced AS (
            SELECT *, CAST(round(unit_price * 100) AS BIGINT) AS cents
            FROM sold WHERE quantity > 0),
        checked AS (
            SELECT *, quantity * cents * (100 - discount) // 100 AS revenue,
                   hour(ordered_at) AS hour
            FROM priced
            WHERE if(cents > 0 AND discount BETWEEN 0 AND 100, true, error('{FAULT}')))
        SELECT hour, country, category, segment, count(*) AS orders,
               sum(revenue)::BIGINT AS revenue,
               sum(revenue - quantity * cost_cents)::BIGINT AS margin
        FROM checked JOIN read_csv($products) USING (product_id)
            JOIN read_csv($customers) USING (customer_id)
        WHERE NOT is_staff GROUP BY ALL ORDER BY hour, country, category, segment"""
    run_query(query, params["folder"])


def on_pandas(params: Any = None) -> None:
    import pandas as pd

    def read(name: str) -> pd.DataFrame:
        return pd.read_csv(f"{params['folder']}/{name}.csv", engine="pyarrow")

    orders = read("orders").drop(columns="reference")
    orders["status"] = orders["status"].str.strip(" ").str.lower()
    orders = orders[orders["status"].isin(SOLD)]
    orders["country"] = orders["country"].str.strip(" ").str.upper()
    orders["discount"] = orders["discount"].fillna(0).astype("int64")
    orders = orders[orders["quantity"] > 0]
    orders["cents"] = (orders["unit_price"] * 100).round().astype("int64")
    if not ((orders["cents"] > 0) & orders["discount"].between(0, 100)).all():
        raise ValueError(FAULT)
    orders["revenue"] = orders["quantity"] * orders["cents"] * (100 - orders["discount"]) // 100
    orders["hour"] = orders["ordered_at"].dt.hour
    orders = orders.merge(read("products"), on="product_id")
    orders["margin"] = orders["revenue"] - orders["quantity"] * orders["cost_cents"]
    orders = orders.merge(read("customers"), on="customer_id")
    totals = (
        orders[~orders["is_staff"]]
        .groupby(KEYS, as_index=False)
        .agg(orders=("revenue", "size"), revenue=("revenue", "sum"), margin=("margin", "sum"))
    )
    totals.to_parquet(report_in(params["folder"]), index=False)


def on_spark(params: Any = None) -> None:
    import pyarrow.parquet as pq
    from pyspark.sql import functions as sql

    with local_spark() as spark:

        def read(name: str, columns: str) -> Any:
            return spark.read.csv(f"{params['folder']}/{name}.csv", columns, header=True)

        orders = read(
            "orders",
            "order_id long, ordered_at timestamp_ntz, customer_id long, product_id long, "
            "quantity long, unit_price double, discount long, status string, country string, "
            "reference string",
        )
        products = read(
            "products", "product_id long, name string, category string, cost_cents long"
        )
        customers = read("customers", "customer_id long, segment string, is_staff boolean")
        totals = (
            orders.drop("reference")
            .withColumn("status", sql.expr("lower(trim(status))"))
            .filter(sql.col("status").isin(SOLD))
            .withColumn("country", sql.expr("upper(trim(country))"))
            .fillna({"discount": 0})
            .filter("quantity > 0")
            .withColumn("cents", sql.expr("CAST(round(unit_price * 100) AS BIGINT)"))
            .filter(f"if(cents > 0 AND discount BETWEEN 0 AND 100, true, raise_error('{FAULT}'))")
            .withColumn("revenue", sql.expr("quantity * cents * (100 - discount) DIV 100"))
            .withColumn("hour", sql.hour("ordered_at"))
            .join(sql.broadcast(products), "product_id")
            .withColumn("margin", sql.expr("revenue - quantity * cost_cents"))
            .join(sql.broadcast(customers), "customer_id")
            .filter("NOT is_staff")
            .groupBy(KEYS)
            .agg(
                sql.count("*").alias("orders"),
                *(sql.sum(name).alias(name) for name in ("revenue", "margin")),
            )
            .sort(KEYS)
        )
        pq.write_table(totals.toArrow(), report_in(params["folder"]))


def hand_tuned(params: Any = None) -> None:
    """One scan with declared types. Countries are cleaned after a first aggregate.

    With no sample at all, DuckDB would take the orders for a small table, and hash them.
    """
    query = f"""
        WITH sold AS (
            SELECT customer_id, product_id, quantity, country, hour(ordered_at) AS hour,
                   coalesce(discount, 0) AS off, CAST(unit_price * 100 AS BIGINT) AS cents,
                   if(cents > 0 AND off BETWEEN 0 AND 100,
                      quantity * cents * (100 - off) // 100, error('{FAULT}')) AS revenue
            FROM read_csv($orders, sample_size = 1, header = true, columns = {{
                order_id: 'BIGINT', ordered_at: 'TIMESTAMP', customer_id: 'BIGINT',
                product_id: 'BIGINT', quantity: 'BIGINT', unit_price: 'DOUBLE', discount: 'BIGINT',
                status: 'VARCHAR', country: 'VARCHAR', reference: 'VARCHAR'}})
            WHERE quantity > 0 AND CASE WHEN status = 'paid' OR status = 'shipped' THEN true
                ELSE lower(trim(status)) IN ('paid', 'shipped') END),
        totals AS (
            SELECT hour, country, category, segment, count(*) AS orders, sum(revenue) AS revenue,
                   sum(revenue - quantity * cost_cents) AS margin
            FROM sold JOIN read_csv($products) USING (product_id)
                JOIN read_csv($customers) USING (customer_id)
            WHERE NOT is_staff GROUP BY ALL)
        SELECT hour, upper(trim(country)) AS country, category, segment,
               sum(orders)::BIGINT AS orders, sum(revenue)::BIGINT AS revenue,
               sum(margin)::BIGINT AS margin
        FROM totals GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4"""
    run_query(query, params["folder"])


task_a_step("daily_task_a_step", STEPS)
for run in (on_duckdb, on_polars, on_pandas, on_spark, hand_tuned):
    with DAG(f"daily_{run.__name__}"):
        task(run)()
