"""Compares `flow.sql` with a plain DuckDB connection, in which the functions are macros."""

from collections import Counter
from datetime import date

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_flowopt import udf

TABLES = {
    "t": {
        "id": [4, 2, 7, 1, 8, 3, 6, 5],
        "k": [1, 2, None, 1, 3, 2, 0, None],
        "x": [10, 0, 3, None, -4, 3, 0, 7],
        "s": ["12", "b", None, "7", "L'A", "b", "", "3"],
        "ok": [True, False, None, True, False, False, False, True],
        "day": [date(2024, 1, n) for n in (3, 1, 2, 9, 9, 4, 5, 1)],
    },
    "u": {"id": [3, 1, 2, 9, 5], "k": [1, 1, None, 4, 2], "y": [0.5, None, 2.0, -1.0, 0.0]},
    "v": {
        "K": pa.array([2, 1, 5], pa.int32()),
        "Name": ["two", "one", None],
        "l": [[1, 2], [], [3]],
    },
}
MACROS = """
    CREATE MACRO twice(n) AS coalesce(n::BIGINT * 2, -1);
    CREATE MACRO tag(s, n) AS s || '/' || n;
    CREATE MACRO share(n) AS 12 / n + 0 * (1 // n);
"""


@udf(pure=True)
def twice(n: int | None) -> int:
    return -1 if n is None else n * 2


@udf(pure=True)
def tag(s: str | None, n: int | None) -> str | None:
    return None if s is None or n is None else f"{s}/{n}"


@udf(pure=True)
def share(n: int | None) -> float | None:
    return None if n is None else 12 / n


class Oracle:
    def __init__(self, here):
        self.here, self.connection = here, duckdb.connect()
        self.connection.execute(f"SET file_search_path = '{here.folder}'; {MACROS}")
        for name, columns in TABLES.items():
            pq.write_table(pa.table(columns), here.folder / f"{name}.parquet")
            added = ", twice(x) AS z" if name == "t" else ""
            self.connection.execute(f"CREATE VIEW {name} AS SELECT *{added} FROM '{name}.parquet'")

    def expected(self, query):
        self.connection.execute(f"CREATE OR REPLACE TABLE answer AS FROM ({query.rstrip('; ')}\n)")
        return self._described(self.connection.table("answer"))

    def flow(self, query, *, costly=True, **settings):
        """With `costly`, a function gives the column `z` of `t`."""
        flow = self.here.flow(**settings)
        inputs = {name: flow.read(f"{name}.parquet") for name in TABLES if name in _words(query)}
        if "t" in inputs:
            z = twice.bind(n="x") if costly else "coalesce(x * 2, -1)"
            inputs["t"] = inputs["t"].derive(z=z)
        flow.sql(query, **inputs, twice=twice, tag=tag, share=share).write("out.parquet")
        return flow

    def check(self, query, *, ordered=False, **settings):
        expected = self.expected(query)
        self.here.run(self.flow(query, **settings))
        found = self._described(self.connection.sql("FROM 'out.parquet'"))
        assert found[0] == expected[0], query
        if ordered:
            assert found[1] == expected[1], query
        assert Counter(found[1]) == Counter(expected[1]), query

    def _described(self, relation):
        # Parquet has no HUGEINT.
        types = [str(kind).replace("HUGEINT", "DECIMAL(38,0)") for kind in relation.types]
        as_text = relation.project("COLUMNS(*)::VARCHAR").fetchall()
        return list(zip(relation.columns, types, strict=True)), as_text


def _words(query):
    return "".join(c if c.isalnum() else " " for c in query.lower()).split()
