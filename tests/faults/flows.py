"""The flows that meet faults, and what each must write, worked out in plain Python."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from airflow_flowopt import Flow, udf

CALL = "faults.call"
OLD = [(-1, -1), (0, -1), (3, -1)]
"""What every output holds before the run. All have the columns `id` and `value`."""
FIRST_REPLACED = 0


@udf(pure=True)
def square(n: int) -> int:
    sys.audit(CALL, n)
    time.sleep(0.005)  # Long enough for worker processes, and for batches to be kept.
    return n * n


@udf(pure=True, reuse=True)
def kept_square(n: int) -> int:
    sys.audit(CALL, n)
    time.sleep(0.005)
    return n * n


@udf(external=True, concurrency=2)
def look_up(n: int) -> int:
    sys.audit(CALL, n)
    time.sleep(0.005)
    return n % 97


def plus_one(n: int) -> int:
    sys.audit(CALL, n)
    return n + 1


def source_rows(random):
    """(id, n), with repeated values of n."""
    return [(id, random.randrange(10_000) if id % 5 else 7) for id in range(150)]


def _totals(rows):
    totals = Counter()
    for id, value in rows:
        totals[id % 4] += value
    return list(totals.items())


def _total(step):
    return step.derive(id="id % 4").aggregate(by="id", value="sum(value)::BIGINT")


def _appended(rows):
    return OLD + rows


def _upserted(rows):
    return list((dict(OLD) | dict(rows)).items())


def _replaced(rows):
    return [row for row in OLD if row[0] < FIRST_REPLACED] + rows


def _replace(step, table):
    step.write_table(table, conn_id="db", mode="replace", where=f"id >= {FIRST_REPLACED}")


def one_task(flow, bucket):
    squares = flow.read("source.csv").derive(n=square).checkpoint()
    rows = squares.derive(value=look_up).select("id", "value")
    rows.filter("value > 9").write("out/rows.csv")
    _total(rows).write("out/totals.parquet")


def one_task_gives(source):
    rows = [(id, n * n % 97) for id, n in source]
    return {"out/rows.csv": [r for r in rows if r[1] > 9], "out/totals.parquet": _totals(rows)}


def several_tasks(flow, bucket):
    squares = flow.read("source.csv").derive(n=square).recovery_point()
    raised = squares.derive(n=plus_one).options(keep=True)
    rows = raised.derive(value=look_up).select("id", "value")
    rows.write_table("appended", conn_id="db", mode="append")
    rows.write("out/rows.parquet")


def several_tasks_gives(source):
    rows = [(id, (n * n + 1) % 97) for id, n in source]
    return {"table appended": _appended(rows), "out/rows.parquet": rows}


def through_a_bucket(flow, bucket):
    rows = flow.read(f"{bucket}source.csv").derive(value=kept_square).select("id", "value")
    rows.write(f"{bucket}out/rows.csv")
    rows.write_table("upserted", conn_id="db", mode="upsert", key="id")
    _total(rows).write("out/totals.csv")


def through_a_bucket_gives(source):
    rows = [(id, n * n) for id, n in source]
    files = {"bucket out/rows.csv": rows, "out/totals.csv": _totals(rows)}
    return files | {"table upserted": _upserted(rows)}


def between_tables(flow, bucket):
    raised = flow.read_table("source", conn_id="db").derive(n=plus_one)
    rows = raised.derive(value=square).select("id", "value")
    _replace(_total(rows), "replaced")
    rows.write_table("appended", conn_id="limited", mode="append")


def between_tables_gives(source):
    rows = [(id, (n + 1) ** 2) for id, n in source]
    return {"table replaced": _replaced(_totals(rows)), "table appended": _appended(rows)}


def in_the_database(flow, bucket):
    """Each write would show if it were made twice, as two of them read their own target."""
    rows = flow.read_table("source", conn_id="db").derive(value="n + 5").select("id", "value")
    rows.write_table("appended", conn_id="db", mode="append")
    more = flow.read_table("upserted", conn_id="db").derive(value="value + 10")
    more.write_table("upserted", conn_id="db", mode="upsert", key="id")
    some = flow.read_table("replaced", conn_id="db").filter(f"id >= {FIRST_REPLACED}")
    _replace(some.derive(value="value + 100"), "replaced")


def in_the_database_gives(source):
    return {
        "table appended": _appended([(id, n + 5) for id, n in source]),
        "table upserted": [(id, value + 10) for id, value in OLD],
        "table replaced": _replaced([(id, v + 100) for id, v in OLD if id >= FIRST_REPLACED]),
    }


def from_the_cache(flow, bucket):
    squares = flow.read("source.csv").derive(n=square).reuse()
    rows = squares.derive(value=plus_one).select("id", "value")
    rows.write("out/rows.csv")
    _total(rows).write(f"{bucket}out/totals.parquet")


def from_the_cache_gives(source):
    rows = [(id, n * n + 1) for id, n in source]
    return {"out/rows.csv": rows, "bucket out/totals.parquet": _totals(rows)}


def in_place(flow, bucket):
    """A retry that read this file again would change it twice."""
    rows = flow.read("out/rows.csv").derive(value="value + 10")
    rows.write("out/rows.csv")
    rows.write("out/copy.parquet")


def in_place_gives(source):
    rows = [(id, value + 10) for id, value in OLD]
    return {"out/rows.csv": rows, "out/copy.parquet": rows}


def in_place_far_away(flow, bucket):
    flow.read(path := f"{bucket}out/rows.csv").derive(value="value + 10").write(path)
    raised = flow.read_table("upserted", conn_id="db").rename(n="value").derive(value=plus_one)
    raised = raised.select("id", "value")
    raised.write_table("upserted", conn_id="db", mode="upsert", key="id")


def in_place_far_away_gives(source):
    return {
        "bucket out/rows.csv": [(id, value + 10) for id, value in OLD],
        "table upserted": [(id, value + 1) for id, value in OLD],
    }


@dataclass(frozen=True)
class Scenario:
    steps: Callable
    gives: Callable
    """From the source's rows to those of each output."""
    feeds_itself: bool = False

    def flow(self, base, bucket):
        self.steps(flow := Flow(self.steps.__name__, base=base), bucket)
        return flow


SCENARIOS = {
    scenario.steps.__name__: scenario
    for scenario in (
        Scenario(one_task, one_task_gives),
        Scenario(several_tasks, several_tasks_gives),
        Scenario(through_a_bucket, through_a_bucket_gives),
        Scenario(between_tables, between_tables_gives),
        Scenario(in_the_database, in_the_database_gives, feeds_itself=True),
        Scenario(from_the_cache, from_the_cache_gives),
        Scenario(in_place, in_place_gives, feeds_itself=True),
        Scenario(in_place_far_away, in_place_far_away_gives, feeds_itself=True),
    )
}
