from datetime import date, datetime, timedelta
from decimal import Decimal

import pendulum
import pytest

from airflow_flowopt.engines.duckdb.quoting import identifier, literal
from airflow_flowopt.model.errors import FlowError


@pytest.mark.parametrize(
    ("value", "type_", "text"),
    [
        (None, '"NULL"', None),
        (True, "BOOLEAN", "true"),
        (-5, "INTEGER", "-5"),
        (10**40, "BIGNUM", str(10**40)),
        (0.1, "DOUBLE", "0.1"),
        (float("-inf"), "DOUBLE", "-inf"),
        (float("nan"), "DOUBLE", "nan"),
        (Decimal("-12345678901234567.89"), "DECIMAL(19,2)", "-12345678901234567.89"),
        (Decimal("1E+3"), "DECIMAL(4,0)", "1000"),
        ("L'Aquila\\", "VARCHAR", "L'Aquila\\"),
        ("007", "VARCHAR", "007"),
        ("a\0'b", "VARCHAR", "a\0'b"),
        (b"\0'", "BLOB", r"\x00\x27"),
        (date(2024, 2, 29), "DATE", "2024-02-29"),
        (datetime(2024, 1, 1, 1, 2, 3, 4), "TIMESTAMP", "2024-01-01 01:02:03.000004"),
        (
            pendulum.datetime(2024, 1, 1, 9, tz="Asia/Tokyo"),
            "TIMESTAMP WITH TIME ZONE",
            "2024-01-01 00:00:00+00",
        ),
        (timedelta(days=-1, microseconds=-1), "INTERVAL", "-1 day -00:00:00.000001"),
        (pendulum.duration(days=2, hours=1), "INTERVAL", "2 days 01:00:00"),
        ((1, None), "INTEGER[]", "[1, NULL]"),
        ({"a": ["x"]}, "STRUCT(a VARCHAR[])", "{'a': [x]}"),
        ({1: "x"}, "MAP(INTEGER, VARCHAR)", "{1=x}"),
    ],
)
def test_a_literal_is_its_value(connection, value, type_, text):
    query = f"SELECT typeof({literal(value)}), {literal(value)}::VARCHAR"
    assert connection.execute(query).fetchall() == [(type_, text)]


def test_a_negative_number_cannot_start_a_comment(connection):
    assert connection.execute(f"SELECT 1-{literal(-1)}").fetchall() == [(2,)]


@pytest.mark.parametrize("value", [object(), {1}, Decimal("1" * 39), ["007", 1], [[1], ["007"]]])
def test_what_has_no_exact_literal_is_refused(value):
    with pytest.raises(FlowError):
        literal(value)


def test_an_identifier_is_its_name(connection):
    name = 'a"b.c'
    assert connection.sql(f"SELECT 1 AS {identifier(name)}").columns == [name]
