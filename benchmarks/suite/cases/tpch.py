"""A report on five TPC-H tables in PostgreSQL. Their rows are fixed, so the seed sets the query."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import psycopg2

from benchmarks.harness.postgres import Database
from benchmarks.suite.case import DAGS, Case, Data, Place
from benchmarks.suite.tables import BASELINES_IMPORT, taken_table

LINES_AT_SCALE_ONE = 6_000_000
REGIONS = ("AFRICA", "AMERICA", "ASIA", "EUROPE", "MIDDLE EAST")
TABLES = {
    "lineitem": (
        "l_orderkey bigint, l_partkey int, l_suppkey int, l_linenumber int, "
        "l_quantity numeric(15,2), l_extendedprice numeric(15,2), l_discount numeric(15,2), "
        "l_tax numeric(15,2), l_returnflag text, l_linestatus text, l_shipdate date, "
        "l_commitdate date, l_receiptdate date, l_shipinstruct text, l_shipmode text, "
        "l_comment text",
        "l_orderkey, l_linenumber",
    ),
    "orders": (
        "o_orderkey bigint, o_custkey int, o_orderstatus text, o_totalprice numeric(15,2), "
        "o_orderdate date, o_orderpriority text, o_clerk text, o_shippriority int, o_comment text",
        "o_orderkey",
    ),
    "customer": (
        "c_custkey int, c_name text, c_address text, c_nationkey int, c_phone text, "
        "c_acctbal numeric(15,2), c_mktsegment text, c_comment text",
        "c_custkey",
    ),
    "nation": ("n_nationkey int, n_name text, n_regionkey int, n_comment text", "n_nationkey"),
    "region": ("r_regionkey int, r_name text, r_comment text", "r_regionkey"),
}
"""The columns and the primary key of each."""


def prepare(place: Place, lines: int, seed: int) -> Data:
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(_make, place.database, lines / LINES_AT_SCALE_ONE), TABLES))
    rng = random.Random(seed)
    year = rng.randint(1992, 1996)
    params = {
        "region": rng.choice(REGIONS),
        "first_day": f"{year}-01-01",
        "last_day": f"{year + 1}-12-31",
        "folder": str(place.folder),
    }
    return Data(params, partial(taken_table, place.database, "late_revenue"))


def _make(database: Database, scale: float, table: str) -> None:
    columns, key = TABLES[table]
    generator = Path(sys.executable).with_name("tpchgen-cli")
    command = [generator, "csv", f"--scale-factor={scale}", f"--tables={table}", "--stdout", "-q"]
    with (
        closing(psycopg2.connect(database.url)) as connection,
        subprocess.Popen(command, stdout=subprocess.PIPE) as made,
    ):
        cursor = connection.cursor()
        cursor.execute(f"CREATE TABLE {table} ({columns})")
        copy = f"COPY {table} FROM STDIN (FORMAT csv, HEADER, FREEZE)"
        cursor.copy_expert(copy, made.stdout, 1 << 20)
        if made.wait():
            raise subprocess.CalledProcessError(made.returncode, command)
        cursor.execute(f"ALTER TABLE {table} ADD PRIMARY KEY ({key})")
        connection.commit()


CASES = (
    Case(
        name="tpch",
        flow_file=DAGS / "tpch.py",
        flow_id="tpch",
        files=(DAGS / "tpch_baselines.py", *BASELINES_IMPORT),
        sizes={"warm-up": 12_000, "small": 120_000, "large": LINES_AT_SCALE_ONE},
        prepare=prepare,
        has_functions=False,
        fastest_engine={"small": "duckdb", "large": "duckdb"},
    ),
)
