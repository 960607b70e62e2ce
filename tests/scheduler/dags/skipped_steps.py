"""Flows with a branch that may be skipped, beside one that always runs."""

from scratch_folder import NUMBERS, OUTPUT, PARAMS

from airflow_flowopt import Flow

COPY = "{{ params.folder }}/copy.csv"

conditional = Flow("conditional", params={**PARAMS, "go": True})
numbers = conditional.read(NUMBERS)
numbers.write(COPY)
numbers.filter("n > 3").when("{{ params.go }}").write(OUTPUT).hint(name="publish")
conditional_dag = conditional.to_dag()

unless_empty = Flow("unless_empty", params={**PARAMS, "above": 3})
numbers = unless_empty.read(NUMBERS)
numbers.write(COPY)
numbers.filter("n > {{ params.above }}").skip_if_empty().write(OUTPUT).hint(name="publish")
unless_empty_dag = unless_empty.to_dag()
