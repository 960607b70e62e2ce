"""What work on Spark is taken to cost, until runs have measured it."""

from airflow_flowopt.engines.spark.cluster import Cluster
from airflow_flowopt.model.placement import Rates

# Java, the session, the executors, and the first query's compiling.
_STARTUP = {"local": 8.0, "standalone": 14.0, "connect": 2.0}
_STATEMENT = 0.4
_SLOWNESS = 18.0
_SECONDS_A_VALUE = 6e-8


def rates_of(cluster: Cluster) -> Rates:
    """A degree counts cores, so that it says how many calls are made at once."""
    most = cluster.executors
    # A Connect server has the executors that it has. The plan can only choose partitions.
    smaller = () if cluster.mode == "connect" else (2**n for n in range((most - 1).bit_length()))
    return Rates(
        startup=_STARTUP[cluster.mode],
        statement=_STATEMENT,
        slowness=_SLOWNESS,
        seconds_a_value_out=_SECONDS_A_VALUE,
        seconds_a_value_in=_SECONDS_A_VALUE,
        dollars_a_second=cluster.dollars_an_hour / 3600 / cluster.executor_cores,
        degrees=tuple(count * cluster.executor_cores for count in (*smaller, most)),
    )
