"""What flies out of New York in bad weather, how late is it, and how much of it lands at night?"""

import flights_functions

from airflow_flowopt import Flow, udf

geodesic_km = udf(pure=True)(flights_functions.geodesic_km)
local_hour = udf(pure=True)(flights_functions.local_hour)

flow = Flow("flights", schedule=None, params={"folder": "."})
flights, airports, planes, weather = (
    flow.read("{{ params.folder }}/" + f"{name}.csv", null=["NA"])
    for name in ("flights", "airports", "planes", "weather")
)
origins = airports.select("faa", "lat", "lon").rename(origin="faa", from_lat="lat", from_lon="lon")
destinations = airports.select("faa", "lat", "lon", "tzone").rename(dest="faa")
(
    flights.filter("air_time IS NOT NULL")
    .join(origins, on="origin")
    .join(destinations, on="dest")
    .derive(km=geodesic_km)
    .derive(landed_at="time_hour + to_minutes(minute + dep_delay + air_time)")
    .derive(landing_hour=local_hour)
    .join(planes.select("tailnum", "manufacturer", "seats"), on="tailnum")
    .join(
        weather.select("origin", "time_hour", "precip", "visib", "wind_speed"),
        on=["origin", "time_hour"],
    )
    .filter("precip > 0 OR visib < 3 OR wind_speed > 25")
    .aggregate(
        by=["origin", "manufacturer"],
        flights="count(*)",
        seat_km="sum(seats * km)",
        mean_delay="avg(arr_delay)",
        night_landings="count(*) FILTER (landing_hour NOT BETWEEN 6 AND 22)",
    )
    .write("{{ params.folder }}/report/{{ ds }}.parquet")
)

dag = flow.to_dag()
