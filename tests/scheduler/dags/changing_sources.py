"""A flow that asks what to do about a schema change, and one that reads what it writes."""

from scratch_folder import NUMBERS, PARAMS

from airflow_flowopt import Flow

DOUBLED = "{{ params.folder }}/doubled_numbers.parquet"

asking = Flow("changing_asks", params=PARAMS, on_schema_change="prompt")
asking.read(NUMBERS).derive(twice="n * 2").select("twice").write(DOUBLED)
first = asking.to_dag()

summing = Flow("changing_sums", params=PARAMS)
summing.read(DOUBLED).aggregate(total="sum(twice)").write("{{ params.folder }}/total.csv")
second = summing.to_dag()
