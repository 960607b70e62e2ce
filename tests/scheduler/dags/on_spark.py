"""A function of the DAG file on local Spark, which tells in which partition it ran."""

from scratch_folder import NUMBERS, OUTPUT, PARAMS

from airflow_flowopt import Flow, udf


@udf(pure=True)
def partition(n: int) -> int:
    from pyspark import TaskContext

    return TaskContext.get().partitionId()


flow = Flow("on_spark", params=PARAMS, engines=["spark"])
flow.read(NUMBERS).filter("n > 1").derive(part=partition).write(OUTPUT)
dag = flow.to_dag()
