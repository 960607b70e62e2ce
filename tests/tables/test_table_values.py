"""Every value reaches its table unchanged, or the write fails and names the column."""

from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_flowopt.model.errors import FlowError

AWKWARD = {
    "amount": pa.array([Decimal("12345678901234567.89"), *[None] * 5], pa.decimal128(19, 2)),
    "big": [9007199254740993, *[None] * 5],
    "text": [None, "", "007", 'a"b', "two\nlines", "\\."],
}
EVERY_TYPE = r"""
CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE pair AS (a int, b text);
CREATE TABLE given (
  id int, j jsonb, spaced json, u uuid, a int[], words text[], n numeric, wide numeric(60, 30),
  e mood, moods mood[], shape polygon, p pair, r tstzrange, ip inet, c char(4), b bytea, f float8,
  small real, d date, ts timestamp, tz timestamptz, clock time, zoned timetz, i interval,
  cash money, bits bit(3)
);
INSERT INTO given VALUES
  (1, '{"n": 1.000000000000000000001}', '{"b" : 1,  "a": 2}', gen_random_uuid(), '{{1,2},{3,NULL}}',
   '{"a,b",NULL,"NULL","","\\"}', 1.50, 1e-30, 'glad', '{sad}', '((0,0),(1,1),(2,0.1))',
   '(,)', '[2024-01-01,)', '10.0.0.1', 'a', '\x00ff5c', '-0', 'NaN', 'infinity', '-infinity',
   'infinity', '24:00', '01:02:03+05:45', '-1 year +2 days -00:00:00.000001', 1.5, '101'),
  (2, 'null', '""', NULL, '[0:1]={1,2}', '{}', 'NaN', -1, NULL, '{}', NULL, '(1,"x y")', 'empty',
   NULL, '', '', 1e-320, 0.1, '0044-03-15 BC', '0001-01-01 00:00:00.000001 BC',
   '0044-03-15 12:00+00 BC', '00:00', NULL, '1000000 hours', NULL, NULL),
  (3, NULL, NULL, NULL, NULL, NULL, 1e100, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
   '-Infinity', NULL, '12000-01-01', '12000-01-01 01:02', '1500-01-01 00:00+00', NULL, NULL, '0',
   NULL, NULL)
"""
TYPES = (
    "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
    "WHERE attrelid = %s::regclass AND attnum > 0 ORDER BY attnum"
)


@pytest.mark.parametrize("as_written", [False, True])
def test_awkward_values_go_there_and_back(here, postgres, as_written):
    flow = here.flow()
    here.table(flow, **AWKWARD).write_table("t", conn_id="db", mode="replace")
    flow.read_table("t", conn_id="db").write("out.parquet")
    here.run(flow, as_written=as_written)
    expected = sorted(here.rows("input"), key=repr)
    assert sorted(postgres.rows("TABLE t"), key=repr) == expected
    assert sorted(here.rows(), key=repr) == expected


@pytest.mark.parametrize("way", ["merged", "as written", "upserted"])
def test_every_type_passes_through_unchanged(here, postgres, engine, way):
    postgres.execute(EVERY_TYPE)
    flow, options = here.flow(), {"mode": "replace"}
    if way == "upserted":
        postgres.execute("CREATE TABLE t (LIKE given, PRIMARY KEY (id)); INSERT INTO t VALUES (1)")
        options = {"mode": "upsert", "key": "id"}
    rows = flow.read_table("given", conn_id="db").hint(engine=engine).filter("id > 0")
    rows.write_table("t", conn_id="db", **options).hint(engine=engine)
    here.run(flow, as_written=way == "as written")
    printed = "SELECT r::text FROM {} AS r ORDER BY id"
    assert postgres.rows(printed.format("t")) == postgres.rows(printed.format("given"))
    assert postgres.rows(TYPES, ["t"]) == postgres.rows(TYPES, ["given"])


FITTING = [
    ("2.0::DOUBLE", "bigint", "2"),
    ("(2 ** 60)::DOUBLE", "bigint", str(2**60)),
    ("0.1::DOUBLE", "numeric(30, 20)", "0.10000000000000000000"),
    ("1e-7::DOUBLE", "numeric", "0.0000001"),
    ("1200", "numeric(4, -2)", "1200"),
    ("0.1::DOUBLE", "real", "0.1"),
    ("0.1::FLOAT", "float8", "0.10000000149011612"),
    ("19.990", "numeric(4, 2)", "19.99"),
    ("19.99", "float8", "19.99"),
    ("'1.50'", "numeric(2, 1)", "1.5"),
    ("'-Infinity'", "float8", "-Infinity"),
    ("170141183460469231731687303715884105727", "numeric", str(2**127 - 1)),
    ("TIMESTAMP_NS '2024-01-02 03:04:05.000006'", "timestamp", "2024-01-02 03:04:05.000006"),
    ("TIMESTAMP '2024-01-02'", "date", "2024-01-02"),
    ("'2024-01-02 03:00+02'", "timestamp(0)", "2024-01-02 01:00:00"),
    ("TIMESTAMP '2024-01-02 03:00'", "timestamptz", "2024-01-02 03:00:00+00"),
    ("NULL", "int[]", None),
    ("['a\"b', NULL, '', 'NULL', '\\']", "text[]", '{"a\\"b",NULL,"","NULL","\\\\"}'),
    ("[[1, 2], [3, 4]]", "int2[]", "{{1,2},{3,4}}"),
    ("['\\x00'::BLOB]", "bytea[]", '{"\\\\x00"}'),
    ("'{1.50,NULL}'", "numeric(2, 1)[]", "{1.5,NULL}"),
    ("{'a': [1]}", "jsonb", '{"a": [1]}'),
    ("7", "varchar(1)", "7"),
    ("true", "int", "1"),
    ("'\\N' || chr(9) || chr(13)", "text", "\\N\t\r"),
    ("-'NaN'::DOUBLE", "float8", "NaN"),
    ("'été'", "varchar(3)", "été"),
]
UNFIT = [
    ("1.5::DOUBLE", "bigint"),
    ("'NaN'::DOUBLE", "int"),
    ("1.5", "int"),
    ("'1.5'", "int"),
    ("40000", "smallint"),
    ("9007199254740993", "float8"),
    ("12345678901234567.89", "float8"),
    ("0.123456789::DOUBLE", "real"),
    ("1e300", "real"),
    ("1.005", "numeric(4, 2)"),
    ("0.1::DOUBLE + 0.2", "numeric(4, 2)"),
    ("'1.005'", "numeric(4, 2)"),
    ("1e-40", "numeric(60, 30)"),
    ("1250", "numeric(4, -2)"),
    ("100", "numeric(4, 2)"),
    ("1.005", "money"),
    ("[1.005]", "numeric(4, 2)[]"),
    ("'{1.005}'", "numeric(4, 2)[]"),
    ("[[]::INT[]]", "int[]"),
    ("'a' || chr(0)", "text"),
    ("['a' || chr(0)]", "text[]"),
    ("'abc  '", "varchar(3)"),
    ("TIMESTAMP_NS '2024-01-02 03:04:05.000000001'", "timestamp"),
    ("'2024-01-02 03:04:05.0000001'", "timestamptz"),
    ("TIMESTAMP '2024-01-02 03:04:05.5'", "timestamp(0)"),
    ("TIMESTAMP '2024-01-02 03:00'", "date"),
    ("'2024-01-02 03:00'", "date"),
    ("'now'", "timestamp"),
    ("'03:00+02'", "time"),
    ("TIME '03:00:00.5'", "time(0)"),
    ("INTERVAL '1 day 1 hour'", "interval day"),
    ("2", "boolean"),
    ("'\\xff'::BLOB", "text"),
    ("[1]", "int"),
    ("DATE '2024-01-02'", "int"),
]


def test_values_that_fit_another_type_are_carried(here, postgres):
    names = [f"c{index}" for index in range(len(FITTING))]
    values, types, printed = zip(*FITTING, strict=True)
    columns = ", ".join(map(" ".join, zip(names, types, strict=True)))
    postgres.execute(f"CREATE TABLE t (id int, {columns})")
    for options in {"mode": "replace"}, {"mode": "upsert", "key": "id"}:
        flow = here.flow()
        rows = here.table(flow, id=[1]).derive(**dict(zip(names, values, strict=True)))
        rows.write_table("t", conn_id="db", **options)
        here.run(flow)
        assert postgres.rows(f"SELECT {'::text, '.join(names)}::text FROM t") == [printed]


@pytest.mark.parametrize(("value", "type"), UNFIT)
def test_a_value_that_would_change_names_its_column(here, postgres, value, type):
    postgres.execute(f"CREATE TABLE t (id int, odd {type})")
    flow = here.flow()
    here.table(flow, id=[1]).derive(odd=value).write_table("t", conn_id="db", mode="append")
    with pytest.raises(FlowError, match=r"Column 'odd' .* cannot carry exactly"):
        here.run(flow)
    assert postgres.rows("TABLE t") == []


@pytest.mark.parametrize(
    ("value", "type"),
    [
        ("1.5::float8", "bigint"),
        ("1.005::numeric", "numeric(4, 2)"),
        ("0.1::float8 + 0.2", "numeric(4, 2)"),
        ("'abc  '::text", "varchar(3)"),
        ("'2024-01-02 03:04:05.5'::timestamp", "timestamp(0)"),
        ("'{0.123456789}'::float8[]", "real[]"),
    ],
)
def test_the_server_does_not_round_rows_that_stay_in_it(postgres, put, value, type):
    postgres.execute(f"CREATE TABLE t (odd {type})")
    with pytest.raises(FlowError, match=r"Column 'odd' .* cannot carry exactly"):
        put(f"SELECT {value} AS odd")
