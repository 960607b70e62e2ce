"""A flow whose output starts another, which knows it by an asset with a name of its own."""

import os

from airflow.sdk import Asset
from scratch_folder import NUMBERS, PARAMS

from airflow_flowopt import Flow

SHARED = os.path.join(os.environ["AIRFLOW_HOME"], "published")

publisher = Flow("publisher", params=PARAMS, base=SHARED)
publisher.read(NUMBERS).write("numbers/{{ ds }}.csv")
publisher_dag = publisher.to_dag()

numbers = Asset(name="numbers", uri=f"file://{SHARED}/numbers")
subscriber = Flow("subscriber", schedule=[numbers], base=SHARED)
# No asset has the URI of the second source.
subscriber.read("numbers/20*.csv").union(subscriber.read("more.csv")).aggregate(
    total="sum(n)"
).write("total.csv")
subscriber_dag = subscriber.to_dag()
