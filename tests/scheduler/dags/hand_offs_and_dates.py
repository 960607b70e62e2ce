"""Flows whose values must survive the trip between tasks, or come from the run."""

from scratch_folder import NUMBERS, OUTPUT, PARAMS

from airflow_flowopt import Flow

big_sum = Flow("big_sum", params=PARAMS, optimize=False)
big_sum.read(NUMBERS).aggregate(total="sum(n)").derive(next="total + 2").write(OUTPUT)
big_sum_dag = big_sum.to_dag()

dated = Flow("dated", params=PARAMS)
dated.read(NUMBERS).limit(1).derive(day="'{{ ds }}'").write("{{ params.folder }}/{{ ds }}.csv")
dated_dag = dated.to_dag()

released_early = Flow("released_early", params=PARAMS)
released_early.read(NUMBERS).filter("n > 3").write(OUTPUT).options(keep=True)
released_early_dag = released_early.to_dag()
