"""A flow in a versioned bundle that writes beside its own file."""

from airflow_flowopt import Flow

flow = Flow("relative_write", params={"folder": ""})
flow.read("{{ params.folder }}/numbers.csv").write("out.csv")
dag = flow.to_dag()
