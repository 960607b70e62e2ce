"""The tpch flow, written by hand in six ways."""

from airflow.sdk import dag, task
from postgres_io import (
    duckdb_csv,
    empty,
    exported,
    extract,
    hand_off,
    load,
    replace_rows,
    spark_csv,
    transaction,
)
from spark_functions import local_spark

PARAMS = {"region": "EUROPE", "first_day": "1994-01-01", "last_day": "1995-12-31"}
TABLES = {
    "lineitem": {
        "l_orderkey": "BIGINT",
        "l_extendedprice": "DECIMAL(15,2)",
        "l_discount": "DECIMAL(15,2)",
        "l_commitdate": "DATE",
        "l_receiptdate": "DATE",
        "l_shipmode": "STRING",
    },
    "orders": {"o_orderkey": "BIGINT", "o_custkey": "INT", "o_orderdate": "DATE"},
    "customer": {"c_custkey": "INT", "c_nationkey": "INT"},
    "nation": {"n_nationkey": "INT", "n_name": "STRING", "n_regionkey": "INT"},
    "region": {"r_regionkey": "INT", "r_name": "STRING"},
}
JOINS = {
    "orders": ("l_orderkey", "o_orderkey"),
    "customer": ("o_custkey", "c_custkey"),
    "nation": ("c_nationkey", "n_nationkey"),
    "region": ("n_regionkey", "r_regionkey"),
}
REPORT = (
    "late_revenue",
    "nation text, month date, shipped_by text, lines bigint, revenue numeric(38,4), "
    "late_revenue numeric(38,4)",
)
GROUPS = ["n_name", "month", "l_shipmode"]
REVENUE, IS_LATE = "l_extendedprice * (1 - l_discount)", "l_receiptdate > l_commitdate"
MONTH = "CAST(date_trunc('month', o_orderdate) AS DATE)"
MEASURES = ["count(*)", "sum(revenue)", "sum(CASE WHEN is_late THEN revenue ELSE 0 END)"]


@dag(params=PARAMS)
def tpch_task_a_step():
    @task
    def read(table):
        return extract(table, TABLES[table])

    @task
    def price(lines):
        derived = f"{REVENUE} AS revenue, {IS_LATE} AS is_late"
        return hand_off(f"SELECT l_orderkey, l_shipmode, {derived} FROM '{lines}'")

    @task
    def join(left, right, keys):
        on, spent = " = ".join(keys), ", ".join(keys)
        return hand_off(f"SELECT * EXCLUDE ({spent}) FROM '{left}' JOIN '{right}' ON {on}")

    @task
    def put_in_months(lines):
        return hand_off(f"SELECT *, {MONTH} AS month FROM '{lines}'")

    @task
    def keep_region(lines, params):
        return hand_off(
            f"SELECT * EXCLUDE r_name FROM '{lines}' WHERE r_name = '{params['region']}'"
        )

    @task
    def keep_days(lines, params):
        days = f"'{params['first_day']}' AND '{params['last_day']}'"
        return hand_off(
            f"SELECT * EXCLUDE o_orderdate FROM '{lines}' WHERE o_orderdate BETWEEN {days}"
        )

    @task
    def add_up(lines):
        return hand_off(f"SELECT {', '.join(GROUPS + MEASURES)} FROM '{lines}' GROUP BY ALL")

    @task
    def write(report):
        load(*REPORT, f"FROM '{report}'")

    lines = price(read("lineitem"))
    for table, keys in JOINS.items():
        lines = join(lines, read(table), list(keys))
    write(add_up(keep_days(keep_region(put_in_months(lines)))))


@dag(params=PARAMS)
def tpch_on_duckdb():
    @task
    def run(params):
        import duckdb

        with exported(TABLES) as paths:
            scans = {table: duckdb_csv(paths[table], types) for table, types in TABLES.items()}
            joins = " ".join(f"JOIN {scans[t]} ON {' = '.join(keys)}" for t, keys in JOINS.items())
            query = f"""
                WITH priced AS (
                  SELECT *, {REVENUE} AS revenue, {IS_LATE} AS is_late FROM {scans["lineitem"]}),
                joined AS (SELECT *, {MONTH} AS month FROM priced {joins})
                SELECT {", ".join(GROUPS + MEASURES)} FROM joined
                WHERE r_name = $region AND o_orderdate BETWEEN $first_day::DATE AND $last_day::DATE
                GROUP BY ALL"""
            rows = duckdb.execute(query, {name: params[name] for name in PARAMS}).fetchall()
        replace_rows(*REPORT, rows)

    run()


@dag(params=PARAMS)
def tpch_on_polars():
    @task
    def run(params):
        from datetime import date

        import polars as pl

        col, days = pl.col, [date.fromisoformat(params[end]) for end in ("first_day", "last_day")]
        # A product has the scale of its factors, so they need all four places.
        types = {"BIGINT": pl.Int64, "INT": pl.Int32, "DATE": pl.Date, "STRING": pl.String}
        types["DECIMAL(15,2)"] = pl.Decimal(17, 4)
        with exported(TABLES) as paths:
            scans = {
                table: pl.scan_csv(paths[table], schema={n: types[t] for n, t in columns.items()})
                for table, columns in TABLES.items()
            }
            lines = scans["lineitem"].with_columns(
                revenue=col.l_extendedprice * (1 - col.l_discount),
                is_late=col.l_receiptdate > col.l_commitdate,
            )
            for table, (left, right) in JOINS.items():
                lines = lines.join(scans[table], left_on=left, right_on=right)
            report = (
                lines.with_columns(month=col.o_orderdate.dt.truncate("1mo"))
                .filter(col.r_name == params["region"])
                .filter(col.o_orderdate.is_between(*days))
                .group_by(GROUPS)
                .agg(pl.len(), col.revenue.sum(), late=(col.revenue.filter("is_late")).sum())
                .collect()
            )
        replace_rows(*REPORT, report.rows())

    run()


@dag(params=PARAMS)
def tpch_on_pandas():
    @task
    def run(params):
        from decimal import Decimal

        import pandas as pd

        def hundredths(column):
            return (column * 100).round().astype("int64")

        with exported(TABLES) as paths:
            tables = {
                table: pd.read_csv(path, engine="pyarrow", dtype_backend="pyarrow")
                for table, path in paths.items()
            }
        lines = tables["lineitem"]
        revenue = hundredths(lines.l_extendedprice) * (100 - hundredths(lines.l_discount))
        is_late = (lines.l_receiptdate > lines.l_commitdate).astype(bool)
        lines = lines[["l_orderkey", "l_shipmode"]].assign(revenue=revenue, late=revenue * is_late)
        for table, (left, right) in JOINS.items():
            lines = lines.merge(tables[table], left_on=left, right_on=right)
            lines = lines.drop(columns=[left, right])
        ordered = lines.o_orderdate.astype("timestamp[s][pyarrow]")
        lines = lines.assign(o_orderdate=ordered, month=ordered.to_numpy("M8[s]").astype("M8[M]"))
        lines = lines[lines.r_name == params["region"]]
        days = pd.Timestamp(params["first_day"]), pd.Timestamp(params["last_day"])
        lines = lines[lines.o_orderdate.between(*days)]
        report = lines.groupby(GROUPS, as_index=False).agg(
            lines=("revenue", "size"), revenue=("revenue", "sum"), late=("late", "sum")
        )
        for name in "revenue", "late":
            report[name] = [Decimal(total).scaleb(-4) for total in report[name]]
        replace_rows(*REPORT, report.itertuples(index=False))

    run()


@dag(params=PARAMS)
def tpch_on_spark():
    @task
    def run(params):
        from pyspark.sql import functions as f

        with exported(TABLES) as paths, local_spark() as spark:
            scans = {
                table: spark_csv(spark, paths[table], types) for table, types in TABLES.items()
            }
            derived = {"revenue": f.expr(REVENUE), "is_late": f.expr(IS_LATE)}
            lines = scans["lineitem"].withColumns(derived)
            for table, (left, right) in JOINS.items():
                lines = lines.join(scans[table], f.col(left) == f.col(right))
            rows = (
                lines.withColumn("month", f.trunc("o_orderdate", "month"))
                .filter(f.col("r_name") == params["region"])
                .filter(f.col("o_orderdate").between(params["first_day"], params["last_day"]))
                .groupBy(GROUPS)
                .agg(*map(f.expr, MEASURES))
                .collect()
            )
        replace_rows(*REPORT, rows)

    run()


@dag(params=PARAMS)
def tpch_hand_tuned():
    @task
    def run(params):
        with transaction() as cursor:
            empty(cursor, *REPORT)
            # PostgreSQL runs the query of an INSERT on one core, but not that of a new table.
            cursor.execute(
                f"""
                SET LOCAL jit = off; SET LOCAL work_mem = '256MB'; SET LOCAL random_page_cost = 1.1;
                CREATE TEMP TABLE report ON COMMIT DROP AS
                SELECT n_name, CAST(date_trunc('month', CAST(o_orderdate AS timestamp)) AS date),
                       l_shipmode, count(*), sum({REVENUE}) AS revenue,
                       coalesce(sum({REVENUE}) FILTER (WHERE {IS_LATE}), 0)
                FROM lineitem, orders, customer, nation, region
                WHERE {" AND ".join(" = ".join(keys) for keys in JOINS.values())}
                  AND r_name = %(region)s AND o_orderdate BETWEEN %(first_day)s AND %(last_day)s
                GROUP BY 1, 2, 3;
                INSERT INTO late_revenue TABLE report""",
                dict(params),
            )

    run()


tpch_task_a_step()
tpch_on_duckdb()
tpch_on_polars()
tpch_on_pandas()
tpch_on_spark()
tpch_hand_tuned()
