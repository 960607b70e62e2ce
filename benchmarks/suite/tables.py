"""What the cases on PostgreSQL tables share."""

import pyarrow as pa
from psycopg.rows import dict_row

from benchmarks.harness.postgres import Database
from benchmarks.suite.case import DAGS

BASELINES_IMPORT = DAGS / "postgres_io.py", DAGS / "spark_functions.py"


def taken_table(database: Database, name: str) -> pa.Table:
    """Its rows. It is dropped, so every contender has to create it."""
    with database.connect() as connection:
        rows = connection.cursor(row_factory=dict_row).execute(f"TABLE {name}").fetchall()
        connection.execute(f"DROP TABLE {name}")
    return pa.Table.from_pylist(rows)
