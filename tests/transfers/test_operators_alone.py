"""The transfer operators with no flow around them. `flow.task` runs any operator."""

import io
from decimal import Decimal

import pyarrow.parquet as pq
import pytest
from airflow.sdk import DAG

from airflow_flowopt import FlowError
from airflow_flowopt.operators import MoveOperator, StageInOperator, StageOutOperator


def run(here, operator, params=None, **arguments):
    """Gives what the operator returns."""
    flow, returned = here.flow(params=params), []
    task = flow.task(operator, name="alone", **arguments)
    flow.task(lambda value: returned.append(value), name="after", value=task)
    here.run(flow)
    return returned[0]


def test_a_pattern_is_staged_in_below_its_fixed_part(here, s3):
    for key in ("in/1/a.csv", "in/2/a.csv", "in/2/b.txt"):
        s3.put(key, key.encode())
    source = f"s3://{s3.name}/{{{{ params.folder }}}}/*/*.csv"
    arguments = {"source": source, "source_conn_id": "lake", "target": f"{here.folder}/copy"}
    copies = run(here, StageInOperator, {"folder": "in"}, **arguments)
    assert copies == [f"{here.folder}/copy/{day}/a.csv" for day in (1, 2)]
    assert (here.folder / "copy/2/a.csv").read_bytes() == b"in/2/a.csv"


def test_a_file_is_staged_out_byte_for_byte_and_retried(here, s3, waits):
    (here.folder / "a.bin").write_bytes(bytes(range(256)))
    s3.server.stop()
    waits.then = s3.server.start
    copies = run(here, StageOutOperator, source=f"{here.folder}/a.bin", target=s3.url("out/"))
    assert (copies, s3.get("out/a.bin")) == ([s3.url("out/a.bin")], bytes(range(256)))
    assert waits.seconds == [1]


def test_a_replica_serves_an_operator_too(here, web, policies):
    web.files["/mirror/a.csv"] = b"n\n"
    replicas = [{"source": f"{web.url}/main", "use": f"{web.url}/mirror"}]
    policies(transfers=[{"steps": "alone", "action": "replica", "replicas": replicas}])
    run(here, StageInOperator, source=f"{web.url}/main/a.csv", target=f"{here.folder}/b.csv")
    assert (here.folder / "b.csv").read_bytes() == b"n\n"


def test_rows_move_from_a_query_to_an_object_and_on_to_a_table(here, s3, postgres):
    postgres.execute(
        "CREATE TABLE cities (name text, price numeric(19, 2)); "
        "INSERT INTO cities VALUES ('L''Aquila', 12345678901234567.89), ('Rome', 1)"
    )
    query, file = "SELECT * FROM cities WHERE name = '{{ params.city }}'", s3.url("a.parquet")
    out = {"source_query": query, "source_conn_id": "db", "target": file}
    assert run(here, MoveOperator, {"city": "L'Aquila"}, **out) == 1
    row = ("L'Aquila", Decimal("12345678901234567.89"))
    assert tuple(pq.read_table(io.BytesIO(s3.get("a.parquet"))).to_pylist()[0].values()) == row
    back = {"source": file, "target_table": "copy", "target_conn_id": "db", "mode": "append"}
    assert run(here, StageOutOperator, **back) == 1
    assert postgres.rows("TABLE copy") == [row]


def test_a_parameter_is_not_rendered_twice(here):
    (here.folder / "a.csv").write_text("n\n1\n")
    paths = {
        "source": f"{here.folder}/a.csv",
        "target": f"{here.folder}/{{{{ params.name }}}}.jsonl",
    }
    run(here, MoveOperator, {"name": "{{ 6 * 7 }}"}, **paths)
    assert (here.folder / "{{ 6 * 7 }}.jsonl").read_text() == '{"n":1}\n'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "/b"}, "one of source="),
        ({"source": "/a", "target": "/b", "target_table": "b"}, "one of target="),
        ({"source_table": "a", "target": "/b"}, "source_conn_id="),
        ({"source": "/a", "target_table": "b", "target_conn_id": "db"}, "mode="),
        ({"source": "/a", "target": "/b", "mode": "append"}, "target_table= for mode="),
        ({"source": "/a", "target_table": "b", "target_conn_id": "db", "mode": "upsert"}, "key="),
    ],
)
def test_wrong_arguments_fail_when_the_dag_is_parsed(arguments, message):
    with DAG("example"), pytest.raises(FlowError, match=message):
        MoveOperator(task_id="alone", **arguments)


def test_a_relative_path_is_refused(here):
    with pytest.raises(FlowError, match=r"an absolute path, not 'a\.csv'"):
        run(here, StageInOperator, source="a.csv", target="/b.csv")
