"""Ordinary days of a text source, each read in the light of those before."""

import pyarrow as pa
import pytest

from airflow_flowopt.model.errors import FlowError


@pytest.fixture
def day(here):
    """Saves a day's file, and gives a flow that copies it."""

    def day(content, name="in.csv", **options):
        (here.folder / name).write_text(content)
        flow = here.flow()
        flow.read(name, **options).write("out.parquet")
        return flow

    return day


@pytest.mark.parametrize(
    ("first", "name", "options"),
    [
        ('{"id": 1, "x": 1.5, "y": null}', "in.jsonl", {}),
        ('{"id": 1, "x": 1.5}', "in.jsonl", {"types": {"x": "DOUBLE"}}),
        ("id,x\n1,1.5\n", "in.csv", {"types": {"x": "DOUBLE"}}),
        ("1,1.5\n", "in.csv", {"header": False}),
    ],
)
def test_an_empty_day_has_the_known_columns(here, day, first, name, options):
    here.run(day(first, name, **options))
    before = here.output()
    here.run(day("", name, **options))
    assert here.output() == before.slice(0, 0)
    here.run(day(first, name, **options))
    assert here.output() == before


def test_a_file_that_has_lost_even_its_header_does_not_empty_the_output(here, day):
    here.run(day("id\n1\n"))
    with pytest.raises(FlowError, match="There is nothing in"):
        here.run(day(""))
    assert here.rows() == [(1,)]


@pytest.mark.parametrize("blank", ['""', " "])
def test_a_day_of_blank_text_keeps_the_type(here, day, stop, blank):
    here.run(day("id,d,n\n1,2024-01-31,5\n"))
    here.run(day(f"id,d,n\n1,{blank},{blank}\n"))
    assert here.rows() == [(1, None, None)]
    assert here.output().schema.types == [pa.int64(), pa.date32(), pa.int64()]
    assert "'n' was retyped" in stop(day(f"id,d,n\n1,,{blank}\n2,,007\n")).text


@pytest.mark.parametrize("mark", "\t|")
def test_earlier_decimal_commas_put_a_point_in_doubt(here, day, mark):
    for cell, value in (("12.500", 12.5), ("1.250,5", 1250.5), ("7", 7), ("2.5", 2.5)):
        here.run(day(f"id{mark}x\n1{mark}{cell}\n"))
        assert here.rows() == [(1, value)]
    with pytest.raises(FlowError, match="more than one reading"):
        here.run(day(f"id{mark}x\n1{mark}12.500\n"))
    here.run(day(f"id{mark}x\n1{mark}12.500\n", decimal=","))
    assert here.rows() == [(1, 12500)]


def test_columns_keep_their_order(here, day):
    here.run(day("a,b\n1,2\n"))
    here.run(day("b,a\n2,1\n"))
    assert here.rows() == [(1, 2)]


def test_a_key_with_no_values_does_not_hide_changes_beside_it(here, day, stop):
    here.run(day('{"o": {"a": 1.5, "b": null, "c": []}}', "in.jsonl"))
    assert "'o' was retyped" in stop(day('{"o": {"a": "x", "b": null}}', "in.jsonl")).text
    here.run(day('{"o": {"a": 2, "c": [1]}}', "in.jsonl"))
    assert here.output().schema.field("o").type.field("a").type == pa.float64()
    here.run(day('{"o": {"a": 2, "b": "x", "c": []}}', "in.jsonl"))
    assert here.rows() == [({"a": 2.0, "b": "x", "c": []},)]


def test_renamed_text_stays_text_and_a_rule_changes_no_type(here, day, stop, archive):
    for name in ("a.csv", "b.csv", "c.csv"):
        here.run(day("id,code\n1,A1\n", name))
    for name in ("a.csv", "b.csv"):
        stop(day("id,codes\n1,1.50\n", name)).accept("read 'codes' as 'code'")
        here.run(day("id,codes\n1,1.50\n", name))
        assert here.rows() == [(1, "1.50")]
    ((rule, _),) = archive.offers()
    archive.adopt(rule.id)
    here.run(day("id,codes\n1,2.50\n", "c.csv"))
    assert here.output().to_pylist() == [{"id": 1, "code": "2.50"}]
    here.run(day("id,code\n1,01/02/2024\n", "c.csv"))
    assert here.rows() == [(1, "01/02/2024")]
    here.run(day("id,code\n1,5\n", "d.csv"))
    said = stop(day("id,codes\n1,x\n", "d.csv")).text
    assert "read 'codes' as 'code', and take 'code' as VARCHAR" in said


@pytest.mark.parametrize("on_error", ["fail", "reject"])
@pytest.mark.parametrize(
    ("name", "form"), [("in.csv", "id,%s\n1,%s\n"), ("in.jsonl", '{"id": 1, "%s": %s}')]
)
def test_a_declared_column_can_be_renamed(here, stop, name, form, on_error):
    def day(column, value):
        (here.folder / name).write_text(form % (column, value))
        flow = here.flow()
        rows = flow.read(name, types={"amount": "INTEGER"}, on_error=on_error)
        rows.select("amount").write("out.parquet")
        return flow

    here.run(day("amount", 5))
    stop(day("total", 6)).accept("read 'total' as 'amount'")
    for column, value in (("total", 6), ("amount", 7)):
        here.run(day(column, value))
        assert (here.rows(), here.output().schema.types) == ([(value,)], [pa.int32()])
    with pytest.raises(FlowError, match=r"does not fit|retyped"):
        here.run(day("total", 1.5))


def test_a_declared_key_may_be_absent_and_a_declared_column_dropped(here, day, stop):
    for row in ('{"id": 1, "x": 2}', '{"id": 1}'):
        here.run(day(row, "in.jsonl", types={"x": "DOUBLE"}))
    assert here.rows() == [(1, None)]
    here.run(day("id,x\n1,2\n", types={"x": "DOUBLE"}))
    stop(flow := day("id\n1\n", types={"x": "DOUBLE"})).accept("go on without")
    for _ in range(2):
        here.run(flow)
    assert here.rows() == [(1,)]
