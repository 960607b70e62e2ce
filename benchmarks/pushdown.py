"""Times table-to-table flows inside PostgreSQL, against handwritten SQL and against DuckDB.

python -m benchmarks.pushdown [--rows 2000000] [--rounds 3]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

from airflow_flowopt import Flow
from airflow_flowopt.authoring.dag_factory import build_dag
from airflow_flowopt.authoring.steps import Rows
from airflow_flowopt.operators.local import LocalRun
from airflow_flowopt.operators.local_context import Request
from benchmarks.harness.postgres import Database, running_postgres

SERVER = {"shared_buffers": "512MB", "work_mem": "64MB", "max_wal_size": "4GB", "fsync": "off"}
TABLES = """
CREATE TABLE sales AS SELECT n AS id, n * 7919 % 1000 AS shop, DATE '2024-01-01' + (n % 365)::int
    AS day, (n * 31 % 4000 / 4.0)::numeric(10,2) AS price, (n % 9 + 1)::int AS amount,
    md5(n::text) AS note FROM generate_series(1::bigint, {rows}) AS n;
CREATE TABLE shops AS SELECT n::bigint AS shop, 'region ' || n % 20 AS region
    FROM generate_series(0, 999) AS n;
CREATE INDEX ON sales (day); ANALYZE
"""
Steps = Callable[[Rows, Rows], Rows]
FLOWS: dict[str, tuple[Steps, str]] = {
    "one day": (
        lambda sales, _: sales.filter("day = '2024-03-01'").derive(total="price * amount"),
        "SELECT *, price * amount AS total FROM sales WHERE day = '2024-03-01'",
    ),
    "join and sum": (
        lambda sales, shops: (
            sales.join(shops, on="shop")
            .aggregate(by=["region", "day"], total="sum(price * amount)", sales="count(*)")
            .check("total > 0")
        ),
        "SELECT region, day, sum(price * amount) AS total, count(*) AS sales "
        "FROM sales JOIN shops USING (shop) GROUP BY region, day",
    ),
    "half of the rows": (
        lambda sales, _: sales.filter("price < 500").derive(note="upper(note)"),
        "SELECT id, shop, day, price, amount, upper(note) AS note FROM sales WHERE price < 500",
    ),
    "latest of each": (
        lambda sales, _: sales.distinct(on="shop", order_by="id desc"),
        "SELECT DISTINCT ON (shop) * FROM sales ORDER BY shop, id DESC",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Flow | Handwritten SQL | Pushed down | Through DuckDB |\n| --- | --- | --- | --- |")
    with running_postgres(SERVER) as database, tempfile.TemporaryDirectory() as store:
        os.environ.update(database.environment("db"))
        database.execute(TABLES.format(rows=options.rows))
        for name, (steps, sql) in FLOWS.items():
            database.execute(f"DROP TABLE IF EXISTS result; CREATE TABLE result AS {sql} LIMIT 0")
            contenders = [
                partial(database.execute, f"INSERT INTO result {sql}"),
                *(partial(_run, steps, engine, store) for engine in ("postgres", "duckdb")),
            ]
            # The first round loads libraries and fills the server's cache.
            rounds = [_round(database, contenders) for _ in range(options.rounds + 1)][1:]
            cells = (f"{statistics.median(each):.2f} s" for each in zip(*rounds, strict=True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\nAll three wrote the same rows in every round.")


def _round(database: Database, contenders: list[partial[None]]) -> list[float]:
    seconds, results = [], set()
    for contender in contenders:
        database.execute("TRUNCATE result")
        started = time.perf_counter()
        contender()
        seconds.append(time.perf_counter() - started)
        results.update(database.rows("SELECT count(*), sum(hashtext(result::text)) FROM result"))
    if len(results) != 1:
        raise SystemExit(f"The rows differ: {results}")
    return seconds


def _run(steps: Steps, engine: str, store: str) -> None:
    flow = Flow("pushdown", base=store, engines=[engine])
    tables = (flow.read_table(name, conn_id="db") for name in ("sales", "shops"))
    steps(*tables).write_table("result", conn_id="db", mode="replace")
    LocalRun(*build_dag(flow), Request(store=store), lambda line: None).run()


if __name__ == "__main__":
    main()
