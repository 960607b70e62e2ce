"""What transfer tasks cost and save, in this process, against an S3 server on loopback.

Each figure is of one flow with and without the rule `split_transfers`. A scheduler adds a hop for
each of the two tasks, which is not measured here.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
from werkzeug.wrappers import Response

from airflow_flowopt import Flow, FlowError, udf
from airflow_flowopt.authoring.dag_factory import build_dag
from airflow_flowopt.operators.local import LocalRun
from airflow_flowopt.operators.local_context import Request
from benchmarks.harness.s3 import Bucket, S3Server

KEPT_SHARE = 20
Measure = Callable[[Bucket, Path, list[str]], float]


@udf(pure=True)
def digit_sum(id: int) -> int:
    return sum(int(digit) for _ in range(5) for digit in str(id)) // 5


def main() -> None:
    options, server = _options(), S3Server()
    server.start()
    os.environ.update(server.environment())
    bucket = server.new_bucket()
    bucket.put("events.parquet", _events(options.rows))
    measures: dict[str, Measure] = {
        "seconds for a run that uses every column and row": _whole,
        "MB fetched by a run that uses 1 of 5 columns and 5% of the rows": _fetched(options.rows),
        "seconds to finish a run whose upload failed": _after_a_failed_upload,
    }
    print("| Measure | One task | Transfer tasks |\n| --- | --- | --- |")
    for title, measure in measures.items():
        rounds = [_round(measure, bucket) for _ in range(options.rounds + 1)][1:]  # One to warm up.
        merged, split = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {title} | {merged:,.2f} | {split:,.2f} |")
    server.stop()


def _round(measure: Measure, bucket: Bucket) -> list[float]:
    figures, outputs = [], []
    for disabled in (["split_transfers"], []):
        bucket.delete("out.parquet")
        with tempfile.TemporaryDirectory() as store:
            figures.append(measure(bucket, Path(store), disabled))
        outputs.append(pq.read_table(io.BytesIO(bucket.get("out.parquet"))))
    if outputs[0] != outputs[1]:
        raise SystemExit("The two plans wrote different rows.")
    return figures


def _whole(bucket: Bucket, store: Path, disabled: list[str]) -> float:
    flow = Flow("whole", disabled_rules=disabled)
    flow.read(bucket.url("events.parquet")).derive(next="id + 1").write(bucket.url("out.parquet"))
    return _seconds(flow, store)


def _fetched(rows: int) -> Measure:
    def measure(bucket: Bucket, store: Path, disabled: list[str]) -> float:
        flow = Flow("pruned", disabled_rules=disabled)
        events = flow.read(bucket.url("events.parquet")).derive(digits=digit_sum)
        events = events.filter(f"id < {rows // KEPT_SHARE}").select("id", "digits")
        events.write(bucket.url("out.parquet"))
        bucket.server.requests.clear()
        _seconds(flow, store)
        return sum(request.sent for request in bucket.requests("GET", "events.parquet")) / 1e6

    return measure


def _after_a_failed_upload(bucket: Bucket, store: Path, disabled: list[str]) -> float:
    flow = Flow("failed", disabled_rules=disabled)
    events = flow.read(bucket.url("events.parquet")).derive(digits=digit_sum)
    events.select("id", "digits").write(bucket.url("out.parquet"))
    refusal = Response("<Error><Code>AccessDenied</Code></Error>", 403)
    bucket.server.disturb = lambda request, answer: refusal if request.method == "PUT" else answer()
    with suppress(FlowError):
        _seconds(flow, store)
    bucket.server.disturb = None
    if bucket.get("out.parquet") is not None:
        raise SystemExit("The upload did not fail.")
    return _seconds(flow, store)


def _seconds(flow: Flow, store: Path) -> float:
    started = time.perf_counter()
    LocalRun(*build_dag(flow), Request(run_id="measured", store=str(store))).run()
    return time.perf_counter() - started


def _events(rows: int) -> bytes:
    texts = ", ".join(f"md5((range + {n})::VARCHAR) AS text_{n}" for n in range(4))
    table = duckdb.sql(f"SELECT range AS id, {texts} FROM range({rows})").to_arrow_table()
    pq.write_table(table, file := io.BytesIO(), row_group_size=max(rows // KEPT_SHARE, 1))
    return file.getvalue()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


if __name__ == "__main__":
    main()
