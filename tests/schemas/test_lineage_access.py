"""The Plan tab follows columns only into the DAGs that its user may read."""

from contextlib import nullcontext

from airflow.models.dag import DagModel
from sqlalchemy import create_engine, insert
from sqlalchemy.orm import Session

from airflow_flowopt.ui import metadata


def test_a_dag_that_may_not_be_read_is_not_among_those_beside(monkeypatch):
    DagModel.__table__.create(engine := create_engine("sqlite://"))
    files = {"own": "/d/a.py", "open": "/d/b.py", "secret": "/d/c.py", "far": "/e/d.py"}
    with Session(engine) as session:
        for name, file in files.items():
            limits = {"max_active_tasks": 1, "max_consecutive_failed_dag_runs": 0}
            row = {"dag_id": name, "fileloc": file, "is_stale": False, "bundle_name": "b"}
            more = {"has_task_concurrency_limits": False, "timetable_type": ""}
            session.execute(insert(DagModel.__table__).values(**row, **limits, **more))
        monkeypatch.setattr(metadata, "create_session", lambda **_: nullcontext(session))
        assert metadata.dags_beside("own", set(files)) == ("/d", ["open", "secret"])
        assert metadata.dags_beside("own", {"own", "open", "far"}) == ("/d", ["open"])
