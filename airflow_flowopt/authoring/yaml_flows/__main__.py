"""Prints the JSON Schema of YAML flows."""

from airflow_flowopt.authoring.yaml_flows.language import json_schema

print(json_schema(), end="")
