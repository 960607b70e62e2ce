"""A shop's sales and margin by the hour: twenty cheap steps, and no Python function."""

from airflow_flowopt import Flow

flow = Flow("daily", schedule=None, params={"folder": "."})
products = flow.read("{{ params.folder }}/products.csv")
customers = flow.read("{{ params.folder }}/customers.csv")
(
    flow.read("{{ params.folder }}/orders.csv")
    .drop("reference")
    .derive(status="lower(trim(status))")
    .filter("status IN ('paid', 'shipped')")
    .derive(country="upper(trim(country))")
    .derive(discount="coalesce(discount, 0)")
    .filter("quantity > 0")
    .derive(cents="CAST(round(unit_price * 100) AS BIGINT)")
    .check("cents > 0 AND discount BETWEEN 0 AND 100")
    .derive(revenue="quantity * cents * (100 - discount) // 100")
    .derive(hour="hour(ordered_at)")
    .join(products, on="product_id")
    .derive(margin="revenue - quantity * cost_cents")
    .join(customers, on="customer_id")
    .filter("NOT is_staff")
    .aggregate(
        by=["hour", "country", "category", "segment"],
        orders="count(*)",
        revenue="sum(revenue)",
        margin="sum(margin)",
    )
    .sort("hour", "country", "category", "segment")
    .write("{{ params.folder }}/report/{{ ds }}.parquet")
)

dag = flow.to_dag()
