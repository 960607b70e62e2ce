"""What users stored with an earlier release opens whole. The files are never made again."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from upath import UPath

from airflow_flowopt.cli.main import main
from airflow_flowopt.model.serialization import plain
from airflow_flowopt.runtime.history import History
from airflow_flowopt.runtime.store import Store


@pytest.fixture
def stored(here):
    shutil.copytree(Path(__file__).parent / "format_1", here.folder, dirs_exist_ok=True)
    return here.folder


def test_statistics_lose_no_field(stored):
    history = History(Store(UPath(stored / "store")), "orders", pytest.fail)
    (run,) = stored.glob("store/statistics/*/runs/*.json")
    (knowledge,) = stored.glob("store/statistics/*/knowledge.json")

    assert plain(history.runs()) == [json.loads(run.read_text())["content"]]
    assert plain(history.knowledge()) == json.loads(knowledge.read_text())["content"]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a lock holds for one Python")
def test_a_lock_is_fresh_and_statistics_still_belong_to_their_steps(stored, capsys):
    main(["lock", str(stored / "orders.py"), "--check"])
    capsys.readouterr()
    main(["explain", str(stored / "orders.py"), "--json"])
    steps = json.loads(capsys.readouterr().out)["written"]["steps"]

    # One of three rows was measured to go, where a guess would say half.
    assert steps["filter_n"]["rows_out"] == pytest.approx(2)
