import pytest


@pytest.mark.parametrize(
    ("dag_id", "skipping"), [("conditional", {"go": False}), ("unless_empty", {"above": 5})]
)
def test_a_skipped_write_shows_as_skipped_and_leaves_its_target(start, tmp_path, dag_id, skipping):
    target = tmp_path / "out.csv"
    target.write_text("from an earlier run")

    skipped = start(dag_id, **skipping).wait()

    assert skipped.states()["publish"] == "skipped"
    assert target.read_text() == "from an earlier run"
    assert (tmp_path / "copy.csv").read_text() == (tmp_path / "numbers.csv").read_text()

    assert set(start(dag_id).wait().states().values()) == {"success"}
    assert target.read_text().split() == ["n", "4", "5"]
