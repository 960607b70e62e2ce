from benchmarks.harness.waiting import wait_until


def test_an_output_starts_the_dag_that_is_scheduled_on_its_uri(airflow, start):
    airflow.wait_for_dag("subscriber")

    (airflow.home / "published").mkdir()
    (airflow.home / "published" / "more.csv").write_text("n\n100\n")

    start("publisher").wait()
    (run,) = wait_until(lambda: airflow.runs("subscriber"), "the subscriber's run")
    run.wait()

    assert (airflow.home / "published" / "total.csv").read_text().split() == ["total", "115"]
