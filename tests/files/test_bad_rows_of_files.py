"""`on_error="reject"`, and the limit on a row's size."""

import pytest

from airflow_flowopt import FlowError
from airflow_flowopt.model import limits

CSV = 'Report\n\nid,day,note\n1,2026-01-31,"two\nlines"\n2,soon,x\n\n3,2026-02-01\n4.5,,x\n5,,""\n'
TYPES = {"id": "INTEGER", "day": "DATE"}


def both(here, name, text, **options):
    here.file(text, name)
    rows = here.flow().read(name, on_error="reject", **options)
    rows.write("good.parquet")
    return here.both_ways(rows.rejects), here.rows("good")


def test_each_row_of_a_csv_is_kept_or_rejected_with_its_line(here):
    bad, good = both(here, "in.csv", CSV, types=TYPES)
    assert [(n, str(day), note) for n, day, note in good] == [
        (1, "2026-01-31", "two\nlines"),
        (5, "None", ""),
    ]
    assert bad == [
        ("in.csv", 6, "2,soon,x", "column 'day' does not fit DATE"),
        ("in.csv", 8, "3,2026-02-01", "2 fields where the table has 3"),
        ("in.csv", 9, "4.5,,x", "column 'id' does not fit INTEGER"),
    ]


def test_json_lines(here):
    text = '{"n": 1}\n{"n": \n\n[2]\n{"n": "x"}\n{"n": 1, "n": 2}\n{"n": 2.5}\n{"n": 7}'
    bad, good = both(here, "in.jsonl", text, types={"n": "BIGINT"})
    assert good == [(1,), (7,)]
    assert [line for _, line, _, _ in bad] == [2, 4, 5, 6, 7]


def test_a_clean_file_and_a_file_of_only_bad_rows(here):
    assert both(here, "a.csv", "a,b\n1,x\n") == ([], [(1, "x")])
    bad, good = both(here, "b.csv", "a,b\ny,x\n", types={"a": "BIGINT"})
    assert (len(bad), good) == (1, [])


def test_a_footer_is_no_reject(read):
    text = "a,b\n1,2\n3\n4,5\nTotal,7\n"
    assert read({"a.csv": text}, on_error="reject", skip_footer=1)[1] == [("1", "2"), ("4", "5")]


def test_rejects_do_not_settle_the_order_of_day_and_month(read):
    files = {"a.csv": "day,n\n13/01/2026,1\n14/01/2026,2\n01/15/2026,3\n01/02/2026,4\n"}
    with pytest.raises(FlowError, match="date_format="):
        read(files, types={"day": "DATE"}, on_error="reject")
    _, rows = read(files, types={"day": "DATE"}, on_error="reject", date_format="%m/%d/%Y")
    assert rows == [("2026-01-15", "3"), ("2026-01-02", "4")]


def test_too_many_rejects_fail_the_run(read):
    assert len(read({"a.csv": CSV}, types=TYPES, on_error="reject", max_rejects=3)[1]) == 2
    with pytest.raises(FlowError, match=r"3 rows are bad.* line 6"):
        read({"a.csv": CSV}, types=TYPES, on_error="reject", max_rejects=2)


def test_rejects_must_be_asked_for(here):
    with pytest.raises(FlowError, match='need on_error="reject"'):
        _ = here.flow().read("in.csv").rejects


def test_a_flows_test_gives_the_rejects_of_its_fixture(here):
    flow = here.flow()
    flow.read("in.csv", on_error="reject").rejects.select("line").write("bad.csv")
    for given, lines in ((here.file("a,b\n1,2\n3\n4,5\n", "x.csv"), [3]), ({"a": [1]}, [])):
        assert flow.test({"in.csv": given})["bad.csv"].to_pydict() == {"line": lines}


@pytest.mark.parametrize(
    ("name", "before", "piece", "after"),
    [
        ("a.csv", "a,b\n" + "1,2\n" * 300 + "1,", "x", "\n"),
        ("a.csv", "a,b\n" + "1,2\n" * 300 + '1,"', "x" * 999 + "\n", '"\n'),
        ("a.jsonl", '{"a": "', "x", '"}\n'),
    ],
    ids=["line", "cell", "json"],
)
def test_a_row_past_the_limit(read, monkeypatch, name, before, piece, after):
    monkeypatch.setattr(limits, "ROW_BYTES", 3_000_000)
    assert read({name: before + piece * (2_500_000 // len(piece)) + after})[1]
    with pytest.raises(FlowError, match="over the limit of 3,000,000 bytes a row"):
        read({name: before + piece * (40_000_000 // len(piece)) + after})
