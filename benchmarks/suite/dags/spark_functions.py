"""A local Spark on every core, whose Python workers can import the modules of this folder."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def local_spark() -> Any:
    from pyspark.sql import SparkSession

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.executorEnv.PYTHONPATH": str(Path(__file__).parent),
        "spark.sql.shuffle.partitions": str(os.cpu_count()),
        "spark.ui.enabled": "false",
    }
    return SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()


def spark_function(function: Callable[[Any], Any], sql_type: str, arrow_type: Any) -> Any:
    """A function of one value, called on Arrow batches."""
    import pyarrow as pa
    from pyspark.sql.functions import arrow_udf

    def on_batch(values: pa.Array) -> pa.Array:
        return pa.array(map(function, values.to_pylist()), arrow_type)

    # Or Spark calls it a second time for each row that passes a filter on its result.
    return arrow_udf(on_batch, sql_type).asNondeterministic()
