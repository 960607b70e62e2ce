"""The flights flow as hand-written Airflow DAGs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, task
from flights_functions import geodesic_km, local_hour
from polars_steps import report_in, task_a_step
from spark_functions import local_spark

KEYS = ["origin", "manufacturer"]
ENDS = ["from_lat", "from_lon", "lat", "lon"]
LANDING = ["landed_at", "tzone"]
FLIGHTS = ["origin", "dest", "tailnum", "time_hour", "minute", "dep_delay", "air_time", "arr_delay"]
PLANES = ["tailnum", "manufacturer", "seats"]
WEATHER = ["origin", "time_hour", "precip", "visib", "wind_speed"]
IS_BAD = "precip > 0 OR visib < 3 OR wind_speed > 25"


def scan(folder: Path, name: str, *columns: str) -> Any:
    import polars as pl

    types = {"time_hour": pl.Datetime("us", "UTC"), "precip": pl.Float64, "visib": pl.Float64}
    types |= dict.fromkeys(("dep_delay", "air_time", "arr_delay"), pl.Int64)
    types = {column: type_ for column, type_ in types.items() if column in columns}
    return pl.scan_csv(folder / f"{name}.csv", null_values="NA", schema_overrides=types).select(
        columns
    )


def with_calls(flights: Any, name: str, function: Callable[..., Any], columns: list[str]) -> Any:
    import polars as pl

    rows = flights.collect()
    values = list(map(function, *(rows[column].to_list() for column in columns)))
    return rows.with_columns(pl.Series(name, values)).lazy()


def read_flights(_: None, folder: Path) -> Any:
    return scan(folder, "flights", *FLIGHTS)


def keep_flown(flights: Any, _: Path) -> Any:
    return flights.drop_nulls("air_time")


def join_origins(flights: Any, folder: Path) -> Any:
    names = {"faa": "origin", "lat": "from_lat", "lon": "from_lon"}
    return flights.join(scan(folder, "airports", *names).rename(names), on="origin")


def join_destinations(flights: Any, folder: Path) -> Any:
    airports = scan(folder, "airports", "faa", "lat", "lon", "tzone")
    return flights.join(airports, left_on="dest", right_on="faa")


def add_distance(flights: Any, _: Path) -> Any:
    return with_calls(flights, "km", geodesic_km, ENDS).drop(ENDS)


def add_landing_time(flights: Any, _: Path) -> Any:
    import polars as pl

    minutes = pl.col("minute") + pl.col("dep_delay") + pl.col("air_time")
    return flights.with_columns(landed_at=pl.col("time_hour") + pl.duration(minutes=minutes))


def add_landing_hour(flights: Any, _: Path) -> Any:
    return with_calls(flights, "landing_hour", local_hour, LANDING).drop(LANDING)


def join_planes(flights: Any, folder: Path) -> Any:
    return flights.join(scan(folder, "planes", *PLANES), on="tailnum")


def join_weather(flights: Any, folder: Path) -> Any:
    return flights.join(scan(folder, "weather", *WEATHER), on=["origin", "time_hour"])


def keep_bad_weather(flights: Any, _: Path) -> Any:
    import polars as pl

    return flights.filter(pl.sql_expr(IS_BAD))


def total(flights: Any, _: Path) -> Any:
    import polars as pl

    return flights.group_by(KEYS).agg(
        flights=pl.len(),
        seat_km=(pl.col("seats") * pl.col("km")).sum(),
        mean_delay=pl.mean("arr_delay"),
        night_landings=(~pl.col("landing_hour").is_between(6, 22)).sum(),
    )


STEPS = (
    *(read_flights, keep_flown, join_origins, join_destinations, add_distance, add_landing_time),
    *(add_landing_hour, join_planes, join_weather, keep_bad_weather, total),
)


def on_polars(params: Any = None) -> None:
    folder, rows = Path(params["folder"]), None
    for step in STEPS:
        rows = step(rows, folder)
    rows.sink_parquet(report_in(folder))


def connected(folder: str) -> Any:
    """DuckDB, in which `csv(name)` reads one of the files."""
    import duckdb

    database = duckdb.connect()
    database.execute("SET VARIABLE folder = ?", [folder])
    database.execute("""CREATE MACRO csv(name) AS TABLE
        FROM read_csv(getvariable('folder') || '/' || name || '.csv', nullstr = 'NA')""")
    return database


def on_duckdb(params: Any = None) -> None:
    import pyarrow as pa

    def distances(a: pa.Array, b: pa.Array, c: pa.Array, d: pa.Array) -> pa.Array:
        return pa.array(map(geodesic_km, *(values.to_pylist() for values in (a, b, c, d))))

    def hours(times: pa.Array, zones: pa.Array) -> pa.Array:
        return pa.array(map(local_hour, times.to_pylist(), zones.to_pylist()))

    database = connected(params["folder"])
    database.execute("SET TimeZone = 'UTC'")
    database.create_function("geodesic_km", distances, ["DOUBLE"] * 4, "DOUBLE", type="arrow")
    database.create_function("local_hour", hours, ["TIMESTAMPTZ", "TEXT"], "BIGINT", type="arrow")
    query = f"""
        WITH placed AS (
            SELECT f.*, geodesic_km(o.lat, o.lon, d.lat, d.lon) AS km,
                   time_hour + to_minutes(minute + dep_delay + air_time) AS landed_at,
                   local_hour(landed_at, d.tzone) AS landing_hour
            FROM csv('flights') AS f JOIN csv('airports') AS o ON origin = o.faa
                JOIN csv('airports') AS d ON dest = d.faa
            WHERE air_time IS NOT NULL)
        SELECT origin, manufacturer, count(*) AS flights, sum(seats * km) AS seat_km,
               avg(arr_delay) AS mean_delay,
               count(*) FILTER (landing_hour NOT BETWEEN 6 AND 22) AS night_landings
        FROM placed JOIN csv('planes') USING (tailnum) JOIN csv('weather') USING (origin, time_hour)
        WHERE {IS_BAD} GROUP BY ALL"""
    database.execute(f"COPY ({query}) TO ?", [report_in(params["folder"])])


def on_pandas(params: Any = None) -> None:
    import pandas as pd

    def read(name: str, columns: list[str]) -> pd.DataFrame:
        return pd.read_csv(f"{params['folder']}/{name}.csv", usecols=columns, engine="pyarrow")

    airports = read("airports", ["faa", "lat", "lon", "tzone"])
    origins = airports[["faa", "lat", "lon"]].set_axis(["origin", "from_lat", "from_lon"], axis=1)
    flights = (
        read("flights", FLIGHTS)
        .dropna(subset="air_time")
        .merge(origins, on="origin")
        .merge(airports, left_on="dest", right_on="faa")
    )
    flights["km"] = list(map(geodesic_km, *(flights[name].tolist() for name in ENDS)))
    minutes = flights["minute"] + flights["dep_delay"] + flights["air_time"]
    landed_at = (flights["time_hour"] + pd.to_timedelta(minutes, unit="min")).dt.to_pydatetime()
    hours = pd.Series(map(local_hour, landed_at, flights["tzone"].tolist()))
    flights = (
        flights.assign(at_night=~hours.between(6, 22))
        .merge(read("planes", PLANES), on="tailnum")
        .merge(read("weather", WEATHER), on=["origin", "time_hour"])
        .query(IS_BAD.lower())
    )
    report = (
        flights.assign(seat_km=flights["seats"] * flights["km"])
        .groupby(KEYS, as_index=False)
        .agg(
            flights=("km", "size"),
            seat_km=("seat_km", "sum"),
            mean_delay=("arr_delay", "mean"),
            night_landings=("at_night", "sum"),
        )
    )
    report.to_parquet(report_in(params["folder"]), index=False)


def on_spark(params: Any = None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyspark.sql import functions as sql

    def on_batches(function: Callable[..., Any], sql_type: str, arrow_type: Any) -> Any:
        def call(*columns: pa.Array) -> pa.Array:
            return pa.array(map(function, *(each.to_pylist() for each in columns)), arrow_type)

        return sql.arrow_udf(call, sql_type)

    with local_spark() as spark:

        def read(name: str, **types: str) -> Any:
            text = spark.read.csv(f"{params['folder']}/{name}.csv", header=True, nullValue="NA")
            return text.select([text[column].cast(type_) for column, type_ in types.items()])

        hour = {"origin": "string", "time_hour": "timestamp"}
        minutes = dict.fromkeys(("minute", "dep_delay", "air_time", "arr_delay"), "int")
        airports = read("airports", faa="string", lat="double", lon="double", tzone="string")
        origins = airports.select("faa", "lat", "lon").toDF("origin", "from_lat", "from_lon")
        planes = read("planes", tailnum="string", manufacturer="string", seats="int")
        weather = read("weather", **hour, precip="double", visib="double", wind_speed="double")
        landed_at = "timestampadd(MINUTE, minute + dep_delay + air_time, time_hour)"
        report = (
            read("flights", **hour, **minutes, dest="string", tailnum="string")
            .dropna(subset="air_time")
            .join(sql.broadcast(origins), "origin")
            .join(sql.broadcast(airports.withColumnRenamed("faa", "dest")), "dest")
            .withColumn("km", on_batches(geodesic_km, "double", pa.float64())(*ENDS))
            .withColumn("landed_at", sql.expr(landed_at))
            .withColumn("landing_hour", on_batches(local_hour, "long", pa.int64())(*LANDING))
            .join(sql.broadcast(planes), "tailnum")
            .join(sql.broadcast(weather), list(hour))
            .filter(IS_BAD)
            .groupBy(KEYS)
            .agg(
                sql.expr("count(*) AS flights"),
                sql.expr("sum(seats * km) AS seat_km"),
                sql.expr("avg(arr_delay) AS mean_delay"),
                sql.expr("count_if(landing_hour NOT BETWEEN 6 AND 22) AS night_landings"),
            )
        )
        pq.write_table(report.toArrow(), report_in(params["folder"]))


def hand_tuned(params: Any = None) -> None:
    """The weather is joined first, time zones are native, and each route is measured once."""
    database = connected(params["folder"])
    database.execute(
        f"""CREATE TABLE routes AS
        WITH bad AS (SELECT origin, time_hour FROM read_csv($weather, nullstr = 'NA',
            sample_size = 1, types = {{time_hour: 'VARCHAR', precip: 'DOUBLE', visib: 'DOUBLE'}})
            WHERE {IS_BAD}),
        flown AS (
            SELECT *, time_hour::TIMESTAMP + to_minutes(minute + dep_delay + air_time) AS landed_at
            FROM read_csv($flights, nullstr = 'NA', sample_size = 1, types = {{
                    time_hour: 'VARCHAR', dep_delay: 'INT', air_time: 'INT', arr_delay: 'INT'}})
                SEMI JOIN bad USING (origin, time_hour)
            WHERE air_time IS NOT NULL),
        airports AS MATERIALIZED (FROM csv('airports'))
        SELECT routes.*, [o.lat, o.lon, d.lat, d.lon] AS ends
        FROM (SELECT origin, dest, manufacturer, count(*) AS flights, sum(seats) AS seats,
                  sum(arr_delay) AS delay, count(arr_delay) AS timed,
                  count(*) FILTER (hour(timezone(tzone, make_timestamptz(epoch_us(landed_at))))
                                   NOT BETWEEN 6 AND 22) AS at_night
              FROM flown JOIN csv('planes') USING (tailnum) JOIN airports ON dest = faa
              GROUP BY ALL) AS routes
            JOIN airports AS o ON origin = o.faa JOIN airports AS d ON dest = d.faa""",
        {name: f"{params['folder']}/{name}.csv" for name in ("flights", "weather")},
    )
    routes = database.execute("SELECT DISTINCT origin, dest, ends FROM routes").fetchall()
    distances = {origin + dest: geodesic_km(*ends) for origin, dest, ends in routes}
    database.execute(
        """COPY (SELECT origin, manufacturer, sum(flights)::BIGINT AS flights,
                     sum(seats * km) AS seat_km, sum(delay) / sum(timed) AS mean_delay,
                     sum(at_night)::BIGINT AS night_landings
                 FROM routes JOIN (SELECT unnest($routes) AS route, unnest($km) AS km)
                     ON route = origin || dest
                 GROUP BY ALL) TO $report""",
        {
            "routes": [*distances],
            "km": [*distances.values()],
            "report": report_in(params["folder"]),
        },
    )


task_a_step("flights_task_a_step", STEPS)
for run in (on_duckdb, on_polars, on_pandas, on_spark, hand_tuned):
    with DAG(f"flights_{run.__name__}"):
        task(run)()
