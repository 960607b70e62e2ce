import duckdb
import pytest

from airflow_flowopt.engines.duckdb.parquet import describe, load, save
from airflow_flowopt.model.schema import Column

EVERY_TYPE = duckdb.connect().sql("FROM test_all_types()").columns


def as_text(connection, query):
    return connection.execute(f"SELECT COLUMNS(*)::VARCHAR FROM ({query})").fetchall()


def stored(connection, query, path, compress=False):
    schema = describe(connection, query)
    save(connection, query, schema, str(path), compress=compress)
    loaded = load(str(path), schema)
    assert describe(connection, loaded) == schema
    return loaded


@pytest.mark.parametrize("column", EVERY_TYPE)
def test_every_type_survives_alone_and_nested(connection, tmp_path, column):
    query = f"""
        SELECT x, [x, NULL] AS l, {{'a b': x}} AS s, (x, 1) AS t, MAP {{1: [x]}} AS m,
            array_value(x) AS a, union_value(u := x) AS u
        FROM (SELECT "{column}" AS x FROM test_all_types())
    """
    loaded = stored(connection, query, tmp_path / "x")
    assert as_text(connection, loaded) == as_text(connection, query)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("(SELECT sum(x) FROM unnest([9007199254740992, 1]) t(x))", "9007199254740993"),
        ("12345678901234567.89", "12345678901234567.89"),
        ("''", ""),
        ("'007'", "007"),
        ("'a\"b' || chr(10)", 'a"b\n'),
        ("NULL", None),
        ("[NULL]", "[NULL]"),
        ("'-0.0'::DOUBLE", "-0.0"),
        ("'nan'::DOUBLE", "nan"),
        ("'-infinity'::DATE", "-infinity"),
        ("to_microseconds(-1)", "-00:00:00.000001"),
        ("'10:00:00+05:30'::TIMETZ", "10:00:00+05:30"),
        ("'{\"a\":  1}'::JSON", '{"a":  1}'),
        ("NULL::STRUCT(a HUGEINT)", None),
        ("MAP {1::HUGEINT: INTERVAL 1 DAY}", "{1=1 day}"),
        ("union_value(b := '1')::UNION(a HUGEINT, b VARCHAR)", "1"),
        ("{'a': [1, 2]}::VARIANT", "{'a': [1, 2]}"),
    ],
)
def test_awkward_values_survive(connection, tmp_path, value, text):
    loaded = stored(connection, f"SELECT {value} AS x", tmp_path / "x", compress=True)
    assert as_text(connection, loaded) == [(text,)]


def test_variants_keep_the_type_that_they_hold(connection, tmp_path):
    values = "[1::HUGEINT::VARIANT, '1'::VARIANT, INTERVAL 1 DAY::VARIANT, 1.5::VARIANT, NULL]"
    loaded = stored(connection, f"SELECT {values} AS x", tmp_path / "x")
    held = f"SELECT variant_typeof(v), v::VARCHAR FROM (SELECT unnest(x) AS v FROM ({loaded}))"
    assert connection.execute(held).fetchall() == [
        ("INT128", "1"),
        ("VARCHAR", "1"),
        ("INTERVAL", "1 day"),
        ("DECIMAL(2, 1)", "1.5"),
        ("VARIANT_NULL", None),
    ]


def test_order_and_row_numbers_hold_across_row_groups(connection, tmp_path):
    schema, path = (Column("file_row_number", "BIGINT"),), str(tmp_path / "x")
    query = "SELECT range FROM range(300000) ORDER BY range DESC -- last first"
    assert save(connection, query, schema, path, compress=False) == 300_000
    rows = connection.execute(load(path, schema, row_number="c0")).fetchall()
    assert rows == [(299_999 - n, n) for n in range(300_000)]


def test_names_and_paths_are_taken_literally(connection, tmp_path):
    for folder, value in (("c0=9/a1", 0), ("c0=9/a[1]", 1), ("c0=9/a*", 2)):
        (tmp_path / folder).mkdir(parents=True)
        query = f'SELECT {value} AS c1, 7 AS c0, 8 AS "a.""b", 9 AS stored'
        loaded = stored(connection, query, tmp_path / folder / "it's.gz")
        assert connection.execute(loaded).fetchall() == [(value, 7, 8, 9)]


def test_rows_without_columns_are_still_counted(connection, tmp_path):
    path = str(tmp_path / "x")
    assert save(connection, "FROM range(2)", (), path, compress=False) == 2
    assert connection.execute(load(path, (), row_number="n")).fetchall() == [(0,), (1,)]
