"""A numeric without a precision, whose type in a flow comes from the day's values."""

from decimal import Decimal

import pytest


@pytest.fixture
def flow(here, postgres, engine):
    postgres.execute("CREATE TABLE cents (x numeric); CREATE TABLE whole (x numeric)")
    return here.flow(engines=[engine])


def test_it_is_not_rounded_where_it_meets_another_scale(here, postgres, flow):
    postgres.execute("INSERT INTO cents VALUES (1.25); INSERT INTO whole VALUES (3), (NULL)")
    cents, whole = (flow.read_table(name, conn_id="db") for name in ("cents", "whole"))
    both = cents.union(whole.derive(x="coalesce(x, 0.5)"))
    both.derive(y="CASE WHEN x < 2 THEN x * 0.9 ELSE x END").write_table(
        "t", conn_id="db", mode="replace"
    )
    here.run(flow)
    expected = (
        "SELECT x, CASE WHEN x < 2 THEN x * 0.9 ELSE x END FROM unnest('{0.5,1.25,3}'::numeric[]) x"
    )
    assert sorted(postgres.rows("TABLE t")) == postgres.rows(expected)


@pytest.mark.parametrize("digits", [17, 18, 26, 27, 36])
def test_it_is_as_wide_as_its_values_need(here, postgres, flow, digits):
    large = Decimal(f"{'9' * digits}.25")
    postgres.execute("INSERT INTO cents VALUES (%s), (-0.01)", [large])
    assert here.result(flow.read_table("cents", conn_id="db").filter("x > 0")) == [(large,)]


def test_a_table_made_on_an_empty_day_takes_later_fractions(here, postgres, flow):
    totals = flow.read_table("cents", conn_id="db").aggregate(total="sum(x)")
    totals.derive(shown="total::DECIMAL(10, 1)").write_table("t", conn_id="db", mode="replace")
    here.run(flow)
    postgres.execute("INSERT INTO cents VALUES (1.25), (2.125)")
    here.run(flow)
    assert postgres.rows("TABLE t") == [(Decimal("3.375"), Decimal("3.4"))]
    declared = (
        "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 't'::regclass"
    )
    assert postgres.rows(f"{declared} AND attnum > 0 ORDER BY attnum") == [
        ("numeric",),
        ("numeric(10,1)",),
    ]


def test_a_union_of_sums_keeps_every_digit(here, postgres, flow):
    postgres.execute("INSERT INTO cents VALUES (1.25); INSERT INTO whole VALUES (3)")
    whole, cents, again = (
        flow.read_table(name, conn_id="db").aggregate(a="sum(x)", b="sum(x * 2)")
        for name in ("whole", "cents", "whole")
    )
    rows = here.both_ways(whole.union(cents, again).filter("a > 1"), ordered=False)
    assert rows == [(Decimal("1.25"), Decimal("2.5")), (3, 6), (3, 6)]


def types_of(here):
    return {field.name: (field.type.precision, field.type.scale) for field in here.output().schema}


def test_a_parquet_file_has_one_type_whatever_the_days_values(here, postgres, flow):
    postgres.execute("ALTER TABLE cents ADD declared numeric(20, 2) DEFAULT 1")
    rows = flow.read_table("cents", conn_id="db").derive(twice="x * 2", cast="x::DECIMAL(20, 3)")
    rows = flow.sql("WITH a AS (SELECT *, twice + 1 AS odd FROM r) SELECT * FROM a", r=rows)
    rows.aggregate(
        by=["x", "cast"], odd="sum(odd)", own="sum(x::DECIMAL(9, 4))", declared="sum(declared)"
    ).write("out.parquet")
    steady = {"x": (38, 9), "cast": (20, 3), "odd": (38, 9), "own": (38, 4), "declared": (38, 2)}
    for values, as_written in ([], False), (["3"], True), (["1.125"], False):
        postgres.execute("DELETE FROM cents")
        postgres.execute("INSERT INTO cents SELECT unnest(%s::numeric[])", [values])
        here.run(flow, as_written=as_written)
        assert types_of(here) == steady
        assert here.rows() == [(x, x, x * 2 + 1, x, 1) for x in map(Decimal, values)]


def test_a_parquet_file_gets_more_places_if_a_value_has_them(here, postgres, flow):
    postgres.execute("INSERT INTO cents VALUES (0.000000000001)")
    assert here.result(flow.read_table("cents", conn_id="db")) == [(Decimal("1e-12"),)]
    assert types_of(here) == {"x": (38, 12)}


def test_the_items_of_an_array_have_that_type_too(here, postgres, flow):
    postgres.execute("CREATE TABLE lists AS SELECT ARRAY[1.255::numeric] AS xs")
    flow.read_table("lists", conn_id="db").explode("xs").write("out.parquet")
    here.run(flow)
    assert types_of(here) == {"xs": (38, 9)}
