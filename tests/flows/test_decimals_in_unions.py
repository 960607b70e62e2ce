"""A union keeps the digits of decimals whose type only running shows."""

from decimal import Decimal

import pyarrow as pa

from airflow_flowopt import udf


@udf(pure=True)
def unchanged(cents: pa.Array) -> pa.Array:
    return cents


def test_an_untyped_functions_decimals_are_not_rounded_beside_long_ones(here):
    rows = here.table(
        here.flow(),
        amount=pa.array([Decimal(7)], pa.decimal128(38, 0)),
        cents=pa.array([Decimal("1.25")], pa.decimal128(5, 2)),
    )
    united = rows.select("amount").union(rows.derive(amount=unchanged).select("amount"))
    assert here.both_ways(united, ordered=False) == [(Decimal("1.25"),), (Decimal(7),)]
