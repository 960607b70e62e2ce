"""How the baselines get rows out of PostgreSQL and into it.

No engine here has a connector of its own. psycopg2's COPY to a file never runs Python for a row,
and loads in less time than the provider's hook.
"""

import csv
import io
import shutil
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from airflow.sdk import Connection, get_current_context


@contextmanager
def transaction():
    import psycopg2

    to = Connection.get("postgres_default")
    account = {"user": to.login, "password": to.password, "dbname": to.schema}
    with closing(psycopg2.connect(host=to.host, port=to.port, **account)) as line, line:
        yield line.cursor()


@contextmanager
def exported(columns_of_tables):
    """The path of a CSV file for each table, with these columns only."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {table: f"{folder}/{table}.csv" for table in columns_of_tables}
        with transaction() as cursor:
            for table, columns in columns_of_tables.items():
                with open(paths[table], "wb", buffering=1 << 20) as file:
                    listed = ", ".join(columns)
                    cursor.copy_expert(f"COPY {table} ({listed}) TO STDOUT CSV HEADER", file)
        yield paths


def empty(cursor, table, declaration):
    cursor.execute(f"CREATE TABLE IF NOT EXISTS {table} ({declaration}); DELETE FROM {table}")


def replace_rows(table, declaration, rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    text.seek(0)
    with transaction() as cursor:
        empty(cursor, table, declaration)
        cursor.copy_expert(f"COPY {table} FROM STDIN CSV", text)


def duckdb_csv(path, types):
    return f"read_csv('{path}', header = true, auto_detect = false, columns = {types!r})"


def spark_csv(spark, path, types):
    schema = ", ".join(f"{name} {kind}" for name, kind in types.items())
    return spark.read.csv(path, schema, header=True)


def hand_off(query):
    """Leaves a DuckDB query's rows for a later task, and gives their file."""
    import duckdb

    path = _folder_of_run() / f"{get_current_context()['ti'].task_id}.parquet"
    path.parent.mkdir(exist_ok=True)
    duckdb.execute("SET preserve_insertion_order = false")
    duckdb.execute(f"COPY ({query}) TO '{path}' (COMPRESSION lz4)")
    return str(path)


def extract(table, types):
    with exported({table: types}) as paths:
        return hand_off(f"FROM {duckdb_csv(paths[table], types)}")


def load(table, declaration, query):
    """The last task of a run, which also removes its hand-offs."""
    import duckdb

    replace_rows(table, declaration, duckdb.execute(query).fetchall())
    shutil.rmtree(_folder_of_run())


def _folder_of_run():
    context = get_current_context()
    return Path(context["params"]["folder"], context["run_id"].replace(":", "-"))
