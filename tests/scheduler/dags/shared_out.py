"""A flow whose two functions are hinted to be long enough for several workers."""

import os
from unittest.mock import patch

from scratch_folder import NUMBERS, OUTPUT, PARAMS, note

from airflow_flowopt import Flow, param, udf


@udf(pure=True, cost=1)
def square(n: int, folder: str) -> int:
    note(folder, "squared", n)
    if n == 13:
        raise ValueError("unlucky")
    return n * n


@udf(pure=True, cost=1)
def halve(square: int, folder: str) -> int:
    note(folder, "halved", square)
    return square // 2


flow = Flow("shared_out", params=PARAMS)
rows = (
    flow.read(NUMBERS)
    .hint(rows=1000)
    .derive(square=square.bind(folder=param("folder")))
    .filter("square > 100")
)
rows.derive(half=halve.bind(folder=param("folder"))).filter("n % 10 != 0").write(OUTPUT)
with patch.dict(os.environ, AIRFLOW__FLOWOPT__MACHINES="2"):
    dag = flow.to_dag()
