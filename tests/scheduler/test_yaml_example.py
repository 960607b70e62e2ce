def test_the_yaml_example_runs_under_the_scheduler(airflow, start, tmp_path):
    airflow.wait_for_dag("orders")
    start("orders").wait()
    assert (tmp_path / "spending.csv").read_text().splitlines()[-1] == "NO,parcel,2,1313.60"
