"""Each kind of change, on a real table and on files, under each policy."""

from decimal import Decimal

import pyarrow as pa
import pytest

from tests.schemas.conftest import Files

ORDERS = {"id": [1, 2], "amount": [10, 20], "city": ["Oslo", "Bern"], "note": [1, 2]}
BEFORE = [(1, 10, "Oslo", 20), (2, 20, "Bern", 40)]
POLICIES = ("default", "propagate", "prompt", "block")


def but(*names, **changed):
    return {name: values for name, values in (ORDERS | changed).items() if name not in names}


class Table:
    is_table = True

    def __init__(self, postgres):
        self.execute = postgres.execute
        self.execute(
            "CREATE TABLE orders (id bigint, amount bigint, city varchar(10), note text); "
            "INSERT INTO orders VALUES (1, 10, 'Oslo', 'a'), (2, 20, 'Bern', 'b')"
        )

    def read(self, flow, name):
        return flow.read_table(name, conn_id="db")

    def change(self, sql, files):
        self.execute(sql)


class Folder(Files):
    is_table = False

    def __init__(self, here, suffix):
        super().__init__(here, suffix)
        self.put("orders", **ORDERS)

    def change(self, sql, files):
        self.path("orders").unlink()
        for name, columns in files.items():
            self.put(name, **columns)


@pytest.fixture(params=["table", "csv", "parquet"])
def source(request, here):
    is_table = request.param == "table"
    return Table(request.getfixturevalue("postgres")) if is_table else Folder(here, request.param)


@pytest.fixture(params=POLICIES)
def flow(request, here, source):
    """It has run once. It computes on `amount`, passes other columns on, and never sees `note`."""
    flow = here.flow(on_schema_change=request.param)
    rows = source.read(flow, "orders").drop("note").derive(twice="amount * 2")
    rows.sort("id").write("out.parquet")
    here.run(flow)
    assert here.rows() == BEFORE
    return flow


@pytest.fixture
def outcome(here, flow, source, stop, archive):
    """The rows after a change, once the first repair is accepted unless the policy lets it pass."""

    def run(sql, files, said, passes_under=()):
        source.change(sql, files)
        if flow.on_schema_change not in passes_under:
            stopped = stop(flow)
            assert said in stopped.text
            assert [each.asks for each in archive.stopped()] == [flow.on_schema_change == "prompt"]
            if not stopped.can_repair:
                return None
            stopped.accept()
        here.run(flow)
        assert (said in "\n".join(here.log)) == (flow.on_schema_change in passes_under)
        rows, here.log = here.rows(), []
        here.run(flow)
        assert here.rows() == rows
        assert said not in "\n".join(here.log)
        return rows

    return run


def test_column_added(outcome):
    rows = outcome(
        "ALTER TABLE orders ADD vip boolean DEFAULT true",
        {"orders": but(vip=[True, True])},
        "column 'vip' was added",
        passes_under=["propagate"],
    )
    assert rows == [(1, 10, "Oslo", True, 20), (2, 20, "Bern", True, 40)]


def test_column_dropped(outcome):
    rows = outcome(
        "ALTER TABLE orders DROP city",
        {"orders": but("city")},
        "column 'city' was dropped",
        passes_under=["propagate"],
    )
    assert rows == [(1, 10, 20), (2, 20, 40)]


def test_column_dropped_that_a_step_needs(outcome):
    rows = outcome("ALTER TABLE orders DROP amount", {"orders": but("amount")}, "would fail")
    assert rows == [(1, None, "Oslo", None), (2, None, "Bern", None)]


def test_column_renamed(outcome, source):
    renamed = {name.replace("amount", "amt"): values for name, values in ORDERS.items()}
    rows = outcome(
        "ALTER TABLE orders RENAME amount TO amt",
        {"orders": renamed},
        "renamed to 'amt'",
        passes_under=["propagate"] * source.is_table,  # In a file it is only a guess.
    )
    assert rows == BEFORE


def test_column_retyped(outcome):
    rows = outcome(
        "ALTER TABLE orders ALTER amount TYPE float8; UPDATE orders SET amount = 1.7 WHERE id = 1",
        {"orders": but(amount=[1.7, 20])},
        "column 'amount' was retyped",
        passes_under=["propagate"],
    )
    assert rows == [(1, 1.7, "Oslo", 3.4), BEFORE[1]]


def test_column_resized(outcome, source):
    is_csv = getattr(source, "suffix", "") == "csv"
    ids = [1, 2**70] if is_csv else pa.array([1, 2], pa.int16())
    rows = outcome(
        "ALTER TABLE orders ALTER id TYPE smallint",
        {"orders": but(id=ids)},
        "column 'id' was resized",
        passes_under=["propagate"],
    )
    assert [Decimal(row[0]) for row in rows] == [1, 2**70 if is_csv else 2]


def test_change_that_cannot_alter_what_is_read(outcome):
    rows = outcome(
        "ALTER TABLE orders ALTER city TYPE varchar(50), ALTER note TYPE text[] USING NULL",
        {"orders": but(note=[5.5, 6])},
        "column 'note' was retyped",
        passes_under=["default", "propagate", "prompt"],
    )
    assert rows == BEFORE


def test_source_dropped(outcome):
    assert outcome("DROP TABLE orders", {}, "the source was dropped") is None


def test_source_renamed(outcome, source):
    rows = outcome(
        "ALTER TABLE orders RENAME TO sales",
        {"sales": ORDERS},
        "renamed to 'sales",
        passes_under=["propagate"] * source.is_table,
    )
    assert rows == BEFORE


def test_source_split_by_columns(outcome):
    rows = outcome(
        "CREATE TABLE sums AS SELECT id, amount FROM orders ORDER BY id DESC; "
        "ALTER TABLE orders DROP amount",
        {"orders": but("amount"), "sums": {"id": [2, 1], "amount": [20, 10]}},
        "split into",
    )
    assert rows == BEFORE


def test_source_split_by_rows(outcome):
    rows = outcome(
        "CREATE TABLE north AS TABLE orders; DELETE FROM north WHERE id = 2; "
        "CREATE TABLE south AS TABLE orders; DELETE FROM south WHERE id = 1; DROP TABLE orders",
        {
            "north": {name: values[:1] for name, values in ORDERS.items()},
            "south": {name: values[1:] for name, values in ORDERS.items()},
        },
        "split into",
    )
    assert rows == BEFORE


def test_source_merged(outcome):
    rows = outcome(
        "CREATE TABLE sales (LIKE orders, seller text); "
        "INSERT INTO sales SELECT *, 'Ann' FROM orders; DROP TABLE orders",
        {"sales": but(seller=["Ann", "Ann"])},
        "merged into 'sales",
    )
    assert rows == BEFORE
