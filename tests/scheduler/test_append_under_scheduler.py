def test_a_killed_append_is_there_once_and_cannot_be_cleared(airflow, postgres):
    postgres.execute("CREATE TABLE given AS SELECT 1 AS x")
    account = {"login": postgres.user, "password": postgres.password, "schema": postgres.name}
    place = {"conn_type": "postgres", "host": "127.0.0.1", "port": postgres.port}
    airflow.add_connection("appending", place | account)

    run = airflow.trigger("appending").wait()

    assert postgres.rows("TABLE t") == [(1,)]
    assert run.tries()["die_on_the_first_try"] == 2
    assert "done by an earlier try" in run.log("die_on_the_first_try")

    run.clear().wait("failed")

    assert postgres.rows("TABLE t") == [(1,)]
    assert "already appended 1 rows to 't'" in run.log()
    assert postgres.password not in run.log()
