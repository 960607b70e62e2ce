"""The peaks flow, written by hand in six ways."""

import math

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

PARAMS = {"regions": ["centre", "stadium"], "training_ends": "2024-01-15", "least_ratio": 2.0}
TABLES = {
    "peaks_calls": {"user_id": "BIGINT", "tower_id": "INT", "started_at": "TIMESTAMP"},
    "peaks_towers": {"tower_id": "INT", "region": "STRING"},
}
EVENTS = "peaks_events", "region text, day date, hour bigint, density bigint, weight bigint"
KEPT = ["region", "day", "hour", "density", "weight"]


def weight(ratio):
    return math.floor(math.log2(ratio))


def define_weight(connection):
    connection.create_function("weight", weight, ["DOUBLE"], "BIGINT")


@dag(params=PARAMS)
def peaks_task_a_step():
    @task
    def read(table):
        return extract(table, TABLES[table])

    @task
    def put_in_hours(calls):
        day, hour = "CAST(started_at AS DATE) AS day", "hour(started_at) AS hour"
        return hand_off(f"SELECT user_id, tower_id, {day}, {hour} FROM '{calls}'")

    @task
    def put_in_regions(calls, towers):
        return hand_off(
            f"SELECT user_id, region, day, hour FROM '{calls}' JOIN '{towers}' USING (tower_id)"
        )

    @task
    def count_people(calls):
        density = "count(DISTINCT user_id) AS density"
        return hand_off(f"SELECT region, day, hour, {density} FROM '{calls}' GROUP BY ALL")

    @task
    def keep_regions(densities, params):
        return hand_off(f"FROM '{densities}' WHERE region IN {params['regions']!r}")

    @task
    def keep_days(densities, comparison, params):
        return hand_off(f"FROM '{densities}' WHERE day {comparison} '{params['training_ends']}'")

    @task
    def learn_usual(training):
        return hand_off(
            f"SELECT region, hour, avg(density) AS expected FROM '{training}' GROUP BY ALL"
        )

    @task
    def join_usual(later, usual):
        return hand_off(f"FROM '{later}' JOIN '{usual}' USING (region, hour)")

    @task
    def compare(rows):
        return hand_off(f"SELECT *, density / expected AS ratio FROM '{rows}'")

    @task
    def keep_peaks(rows, params):
        return hand_off(f"FROM '{rows}' WHERE ratio >= {params['least_ratio']}")

    @task
    def weigh(peaks):
        import duckdb

        define_weight(duckdb)
        return hand_off(f"SELECT *, weight(ratio) AS weight FROM '{peaks}'")

    @task
    def write(events):
        load(*EVENTS, f"SELECT {', '.join(KEPT)} FROM '{events}'")

    calls = put_in_regions(put_in_hours(read("peaks_calls")), read("peaks_towers"))
    densities = keep_regions(count_people(calls))
    usual = learn_usual(keep_days(densities, "<"))
    write(weigh(keep_peaks(compare(join_usual(keep_days(densities, ">="), usual)))))


@dag(params=PARAMS)
def peaks_on_duckdb():
    @task
    def run(params):
        import duckdb

        define_weight(duckdb)
        with exported(TABLES) as paths:
            calls, towers = (duckdb_csv(paths[table], types) for table, types in TABLES.items())
            query = f"""
                WITH calls AS (
                  SELECT *, CAST(started_at AS DATE) AS day, hour(started_at) AS hour FROM {calls}),
                counted AS (
                  SELECT region, day, hour, count(DISTINCT user_id) AS density
                  FROM calls JOIN {towers} USING (tower_id) GROUP BY ALL),
                densities AS (FROM counted WHERE region IN $regions),
                usual AS (
                  SELECT region, hour, avg(density) AS expected FROM densities
                  WHERE day < $training_ends::DATE GROUP BY ALL),
                compared AS (
                  SELECT *, density / expected AS ratio FROM densities
                  JOIN usual USING (region, hour) WHERE day >= $training_ends::DATE)
                SELECT region, day, hour, density, weight(ratio) FROM compared
                WHERE ratio >= $least_ratio"""
            rows = duckdb.execute(query, {name: params[name] for name in PARAMS}).fetchall()
        replace_rows(*EVENTS, rows)

    run()


@dag(params=PARAMS)
def peaks_on_polars():
    @task
    def run(params):
        from datetime import date

        import polars as pl

        col, training_ends = pl.col, date.fromisoformat(params["training_ends"])
        with exported(TABLES) as paths:
            # With its format, a time is parsed six times as fast as by the CSV reader.
            started_at = col.started_at.str.to_datetime("%Y-%m-%d %H:%M:%S", cache=False)
            calls = pl.scan_csv(paths["peaks_calls"]).with_columns(started_at)
            densities = (
                calls.with_columns(day=col.started_at.dt.date(), hour=col.started_at.dt.hour())
                .join(pl.scan_csv(paths["peaks_towers"]), on="tower_id")
                .group_by("region", "day", "hour")
                .agg(density=col.user_id.n_unique())
                .filter(col.region.is_in(params["regions"]))
            )
            training = densities.filter(col.day < training_ends)
            usual = training.group_by("region", "hour").agg(expected=col.density.mean())
            events = (
                densities.filter(col.day >= training_ends)
                .join(usual, on=["region", "hour"])
                .with_columns(ratio=col.density / col.expected)
                .filter(col.ratio >= params["least_ratio"])
                .with_columns(weight=col.ratio.map_elements(weight, pl.Int64))
                .select(KEPT)
                .collect()
            )
        replace_rows(*EVENTS, events.rows())

    run()


@dag(params=PARAMS)
def peaks_on_pandas():
    @task
    def run(params):
        import pandas as pd

        with exported(TABLES) as paths:
            calls, towers = (pd.read_csv(path, engine="pyarrow") for path in paths.values())
        calls = calls.assign(day=calls.started_at.dt.normalize(), hour=calls.started_at.dt.hour)
        calls = calls.merge(towers.astype({"region": "category"}), on="tower_id")
        groups = calls.groupby(["region", "day", "hour"], as_index=False, sort=False)
        densities = groups.agg(density=("user_id", "nunique"))
        densities = densities[densities.region.isin(params["regions"])]
        training = densities[densities.day < params["training_ends"]]
        usual = training.groupby(["region", "hour"], as_index=False).agg(
            expected=("density", "mean")
        )
        later = densities[densities.day >= params["training_ends"]]
        later = later.merge(usual, on=["region", "hour"])
        later["ratio"] = later.density / later.expected
        events = later[later.ratio >= params["least_ratio"]]
        events = events.assign(weight=events.ratio.map(weight), day=events.day.dt.date)
        replace_rows(*EVENTS, events[KEPT].itertuples(index=False))

    run()


@dag(params=PARAMS)
def peaks_on_spark():
    @task
    def run(params):
        from pyspark.sql import functions as f

        with exported(TABLES) as paths, local_spark() as spark:
            calls, towers = (spark_csv(spark, paths[t], types) for t, types in TABLES.items())
            densities = (
                calls.withColumns({"day": f.to_date("started_at"), "hour": f.hour("started_at")})
                .join(towers, "tower_id")
                .groupBy("region", "day", "hour")
                .agg(f.count_distinct("user_id").alias("density"))
                .filter(f.col("region").isin(params["regions"]))
                .cache()
            )
            training = densities.filter(f.col("day") < params["training_ends"])
            usual = training.groupBy("region", "hour").agg(f.avg("density").alias("expected"))
            peaks = (
                densities.filter(f.col("day") >= params["training_ends"])
                .join(usual, ["region", "hour"])
                .withColumn("ratio", f.col("density") / f.col("expected"))
                .filter(f.col("ratio") >= params["least_ratio"])
                .select("region", "day", "hour", "density", "ratio")
                .collect()
            )
        replace_rows(*EVENTS, [(*row[:-1], weight(row.ratio)) for row in peaks])

    run()


@dag(params=PARAMS)
def peaks_hand_tuned():
    @task
    def run(params):
        with transaction() as cursor:
            empty(cursor, *EVENTS)
            # PostgreSQL runs the query of an INSERT on one core, but not that of a new table.
            cursor.execute(
                """
                SET LOCAL jit = off;
                CREATE TEMP TABLE densities ON COMMIT DROP AS
                SELECT region, CAST(hour AS date) AS day, date_part('hour', hour) AS hour,
                       count(DISTINCT user_id) AS density
                FROM (SELECT region, date_trunc('hour', started_at) AS hour, user_id
                      FROM peaks_calls JOIN peaks_towers USING (tower_id)
                      WHERE region = ANY(%(regions)s)) AS calls
                GROUP BY calls.hour, region;
                INSERT INTO peaks_events
                SELECT region, day, hour, density, floor(log(2, CAST(ratio AS numeric)))
                FROM (SELECT *, density / CAST(avg(density) FILTER (WHERE day < %(training_ends)s)
                                  OVER (PARTITION BY region, hour) AS float8) AS ratio
                      FROM densities) AS compared
                WHERE day >= %(training_ends)s AND ratio >= %(least_ratio)s""",
                dict(params),
            )

    run()


peaks_task_a_step()
peaks_on_duckdb()
peaks_on_polars()
peaks_on_pandas()
peaks_on_spark()
peaks_hand_tuned()
