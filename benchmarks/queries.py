"""Times queries through `flow.sql`, in this process, against DuckDB alone writing the same file."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb

from airflow_flowopt import Flow
from airflow_flowopt.authoring.dag_factory import build_dag
from airflow_flowopt.operators.local import LocalRun
from airflow_flowopt.operators.local_context import Request

GOAL = 1.2
CUSTOMER_SHARE = 8
QUERIES = {
    "aggregate": "SELECT shop, day, sum(price * amount) AS total, count(DISTINCT customer) AS "
    "customers FROM sales GROUP BY ALL",
    "join": "SELECT name, sum(price) AS total FROM sales JOIN customers USING (customer) "
    "GROUP BY name",
    "window": "SELECT id, sum(amount) OVER (PARTITION BY customer ORDER BY id) AS run FROM sales",
    "sort": "SELECT id, customer, note FROM sales ORDER BY note, id",
    "wide": "SELECT *, price * amount AS total, upper(note) AS loud FROM sales",
    "twice": "SELECT id FROM sales WHERE price > (SELECT avg(price) FROM sales) AND note < 'n8'",
}
Seconds = tuple[float, float]
"""On the clock, and of all cores together."""


def main() -> None:
    options = _options()
    print("| Query | Input | DuckDB | flow.sql | Ratio | Ratio of CPU time |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for suffix in options.formats:
            files = _write_inputs(Path(scratch), options.rows, suffix)
            _through_flow("FROM customers LIMIT 1", files, Path(scratch, "ours.parquet"))  # Warm-up
            for name in options.queries:
                alone, ours = _race(QUERIES[name], files, Path(scratch), options.rounds)
                print(f"| {name} | {suffix} | {_summary(alone, ours)} |", flush=True)
    print(f"\nEvery pair wrote the same rows. The goal is a ratio of {GOAL} or less.")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    formats = ["parquet", "csv"]
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--queries", nargs="+", choices=QUERIES, default=list(QUERIES))
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    return parser.parse_args()


def _write_inputs(folder: Path, rows: int, suffix: str) -> dict[str, Path]:
    customers = max(rows // CUSTOMER_SHARE, 1)
    tables = {
        "sales": f"""SELECT i AS id, (hash(i, 1) % {customers})::BIGINT AS customer,
            (hash(i, 2) % 50)::BIGINT AS shop, DATE '2024-01-01' + (hash(i, 3) % 365)::INT AS day,
            (hash(i, 4) % 4000) / 4 AS price, (hash(i, 5) % 9 + 1)::BIGINT AS amount,
            'n' || left(md5(i::VARCHAR), 20) AS note FROM range({rows}) AS r(i)""",
        "customers": f"SELECT i AS customer, 'c' || i AS name FROM range({customers}) AS r(i)",
    }
    files = {name: folder / f"{name}.{suffix}" for name in tables}
    for name, query in tables.items():
        duckdb.execute(f"COPY ({query}) TO '{files[name]}'")
    return files


def _alone(query: str, files: dict[str, Path], output: Path) -> None:
    with duckdb.connect(config={"temp_directory": str(output.parent / "spill")}) as connection:
        connection.execute("SET enable_progress_bar = false")
        # Unlike a view, a CTE that is not used does not have its file read.
        tables = (f"{name} AS NOT MATERIALIZED (FROM '{path}')" for name, path in files.items())
        connection.execute(f"COPY (WITH {', '.join(tables)} {query}) TO '{output}'")


def _through_flow(query: str, files: dict[str, Path], output: Path) -> None:
    flow = Flow("queries", base=output.parent)
    inputs = {name: flow.read(path) for name, path in files.items() if f" {name} " in f"{query} "}
    flow.sql(query, **inputs).write(output)
    request = Request(store=str(output.parent / "store"))
    LocalRun(*build_dag(flow), request, lambda _: None).run()


def _race(
    query: str, files: dict[str, Path], folder: Path, rounds: int
) -> tuple[list[Seconds], list[Seconds]]:
    outputs = folder / "alone.parquet", folder / "ours.parquet"
    times: tuple[list[Seconds], list[Seconds]] = [], []
    for round_ in range(rounds):
        for side in (round_ % 2, 1 - round_ % 2):  # so that neither always runs first
            outputs[side].unlink(missing_ok=True)
            run = (_alone, _through_flow)[side]
            times[side].append(_timed(partial(run, query, files, outputs[side])))
    if len({_digest(output) for output in outputs}) > 1:
        raise SystemExit(f"The rows differ for: {query}")
    return times


def _timed(run: Callable[[], None]) -> Seconds:
    clock, cpu = time.perf_counter(), time.process_time()
    run()
    return time.perf_counter() - clock, time.process_time() - cpu


def _digest(output: Path) -> tuple[object, ...]:
    """By value, as DuckDB alone writes a sum of integers as a double."""
    rows = duckdb.read_parquet(str(output))
    values = (
        f"{name}::DOUBLE" if "DECIMAL" in str(kind) else name
        for name, kind in zip(rows.columns, rows.types, strict=True)
    )
    return rows.aggregate(f"count(*), sum(hash({', '.join(values)}))").fetchall()[0]


def _summary(alone: list[Seconds], ours: list[Seconds]) -> str:
    """Ratios are taken within a round, since a machine's speed drifts between rounds."""
    medians = (statistics.median(clock for clock, _ in times) for times in (alone, ours))
    ratios = (
        statistics.median(b[kind] / a[kind] for a, b in zip(alone, ours, strict=True))
        for kind in (0, 1)
    )
    return " | ".join([*(f"{s:.2f} s" for s in medians), *(f"{r:.2f}x" for r in ratios)])


if __name__ == "__main__":
    main()
