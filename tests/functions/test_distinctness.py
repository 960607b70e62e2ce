import duckdb
import pytest

from airflow_flowopt.engines.duckdb.session import Session
from airflow_flowopt.runtime.execution.distinctness import are_distinct


@pytest.mark.parametrize(
    ("more", "expected"),
    [([], True), ([-1, -2], True), ([-1, -1], False), ([-1, -2, 7], False), ([None, None], False)],
)
def test_equal_hashes_are_not_taken_for_equal_inputs(more, expected, tmp_path):
    connection = duckdb.connect()
    connection.execute("CREATE MACRO hash(n) AS CASE WHEN n < 0 OR n IS NULL THEN -1 ELSE n END")
    connection.execute("CREATE TABLE t AS FROM range(1000) UNION ALL SELECT unnest($1)", [more])
    session = Session(connection, tmp_path)
    assert are_distinct(session, ["range"], "FROM t", 1000 + len(more)) is expected
