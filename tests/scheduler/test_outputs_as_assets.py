from benchmarks.harness.waiting import wait_until


def test_an_output_starts_the_dag_that_is_scheduled_on_its_uri(airflow, start):
    airflow.wait_for_dag("subscriber")

    start("publisher").wait()
    (run,) = wait_until(lambda: airflow.runs("subscriber"), "the subscriber's run")
    run.wait()

    assert (airflow.home / "published" / "total.csv").read_text().split() == ["total", "15"]
