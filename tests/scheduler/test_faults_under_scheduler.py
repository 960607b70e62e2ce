"""Every task is killed at a seeded point, and the answer to the append's COMMIT is lost."""

import json
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import pytest

from airflow_flowopt.cli.main import main
from tests.faults.cable import Cable

IS_FULL_RUN = "FAULTS" in os.environ
NUMBERS = range(150)
EXPECTED = [(n, (n * n + 1) % 97) for n in NUMBERS]


def begin(airflow, start_in, folder, database, cable, random):
    (folder / "tmp").mkdir(parents=True)
    (folder / "numbers.csv").write_text("\n".join(["n", *map(str, NUMBERS)]))
    # Every task gets as far as 25 points. Later ones reach into its tidying up, or past its end.
    kills, latest = (2, 70) if IS_FULL_RUN else (1, 25)
    tasks = sorted(airflow.tasks("killed_at_random"))
    drawn = {task: [random.randrange(latest) for _ in range(kills)] for task in tasks}
    (folder / "points.json").write_text(json.dumps(drawn))
    database.execute("CREATE TABLE appended (id bigint, value bigint)")
    cable.meets = lambda commits_a_write: "after" if commits_a_write and not cable.commits else None
    account = {"login": database.user, "password": database.password, "schema": database.name}
    place = {"conn_type": "postgres", "host": "127.0.0.1", "port": cable.port}
    airflow.add_connection(database.name, place | account)
    return start_in(folder, "killed_at_random", db=database.name)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="Orphans are looked for in /proc.")
def test_killed_tasks_change_no_row_and_leave_nothing(
    airflow, start_in, postgres_cluster, tmp_path, monkeypatch
):
    with ExitStack() as stack:
        runs, kills = [], 0
        for seed in range(4 if IS_FULL_RUN else 1):
            folder, database = tmp_path / str(seed), postgres_cluster.new_database()
            cable = stack.enter_context(closing(Cable(database.port)))
            run = begin(airflow, start_in, folder, database, cable, Random(seed))
            runs.append((run, folder, database, cable))

        for run, folder, database, cable in runs:
            run.wait()

            kills += len((folder / "struck").read_text().splitlines())
            assert cable.commits == 1
            assert sorted(database.rows("TABLE appended")) == EXPECTED
            lines = (folder / "out.csv").read_text().split()
            assert lines == ["id,value", *(f"{id},{value}" for id, value in EXPECTED)]
            assert not any(map(is_running, set((folder / "processes").read_text().split())))

            monkeypatch.setenv("AIRFLOW__FLOWOPT__STORE", str(folder / "store"))
            monkeypatch.setattr("tempfile.tempdir", str(folder / "tmp"))
            main(["clean", "--older-than", "0"])
            left = [*folder.glob("tmp/*"), *folder.rglob(".flowopt-*")]
            assert [*left, *folder.glob("store/killed_at_random*/*")] == []

    print(f"{kills} kills and {len(runs)} lost commits struck under the scheduler")
    assert kills >= 3
