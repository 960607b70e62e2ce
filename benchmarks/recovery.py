"""Measures what recovery costs with no fault, what a late failure costs, and what a rerun pays."""

import argparse
import hashlib
import os
import resource
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_flowopt import Flow, FlowError, udf
from airflow_flowopt.authoring.dag_factory import build_dag
from airflow_flowopt.model.recovery import RECOVERY_RULES
from airflow_flowopt.operators.local import LocalRun
from airflow_flowopt.operators.local_context import Request

FAILS_AT, NEW_SHARE = 0.9, 0.01
HASHES_A_CALL = 400
FAULT = "FLOWOPT_BENCHMARK_FAULT"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=150_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name), options.rows)
        full = bench.overhead(options.rounds)
        for fault in ("raise", "kill"):
            bench.late_failure(fault, full, options.rounds)
        bench.rerun()
    print("Every run wrote the rows that plain Python gives.")


def signature_of(text: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"salt", HASHES_A_CALL).hex()[:16]


def text_of(n: int) -> str:
    return f"post {n}: " + "some words of a review " * 4


class Bench:
    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.rows = folder, rows
        self.calls = folder / "calls"
        self.expected = [signature_of(text_of(n)) for n in range(rows + self.new_rows)]
        self.write_input(rows)

    @property
    def new_rows(self) -> int:
        return max(round(self.rows * NEW_SHARE), 1)

    def overhead(self, rounds: int) -> float:
        """Gives the seconds of a full run with recovery on."""
        self.run(self.flow())  # Loads the libraries, which both sides would otherwise pay unevenly.
        on, off = [], []
        for number in range(rounds):
            for rules in [(), RECOVERY_RULES][:: -1 if number % 2 else 1]:
                shutil.rmtree(self.folder / "store")
                (off if rules else on).append(self.run(self.flow(rules)))
        for place, what in enumerate(("elapsed", "CPU")):
            share = statistics.median(a[place] / b[place] for a, b in zip(on, off, strict=True)) - 1
            seconds = [statistics.median(run[place] for run in side) for side in (on, off)]
            print(
                f"No fault, {what}: {seconds[0]:.2f} s with recovery, {seconds[1]:.2f} s without; "
                f"median overhead of a round {share:+.1%} (goal: under 5%)",
                flush=True,
            )
        return statistics.median(elapsed for elapsed, _ in on)

    def late_failure(self, fault: str, full: float, rounds: int) -> None:
        seconds = []
        for _ in range(rounds):
            shutil.rmtree(self.folder / "store")
            self.fail(fault)
            seconds.append(self.run(self.flow(), "failing")[0])
        taken = statistics.median(seconds)
        print(
            f"A {fault} at {FAILS_AT:.0%}: finished in {taken:.2f} s, {taken / full:.1%} of a full "
            "run (goal: under 20%)",
            flush=True,
        )

    def rerun(self) -> None:
        counts = []
        for rows in (self.rows, self.rows + self.new_rows):
            self.write_input(rows)
            self.calls.write_text("")
            seconds = self.run(self.flow(reuse=True))[0]
            counts.append(self.calls.stat().st_size)
            print(f"{rows:,} rows with reuse=True: {counts[-1]:,} calls, {seconds:.2f} s")
        print(f"With {NEW_SHARE:.0%} new rows: {counts[1] / counts[0]:.2%} of the calls (goal: 1%)")

    def flow(self, disabled_rules: Sequence[str] = (), reuse: bool = False) -> Flow:
        doomed, calls = text_of(int(self.rows * FAILS_AT)), str(self.calls)

        @udf(pure=True, reuse=reuse)
        def signature(text: str) -> str:
            if text == doomed and (fault := os.environ.get(FAULT)):
                if fault != "raise":
                    os.kill(int(fault), signal.SIGKILL)
                raise ConnectionError("a fault that the benchmark asked for")
            if reuse:
                with open(calls, "a") as file:
                    file.write(".")
            return signature_of(text)

        flow = Flow("recovery", base=self.folder, disabled_rules=disabled_rules)
        flow.read("posts.parquet").derive(signature=signature).drop("text").write("out.parquet")
        return flow

    def run(self, flow: Flow, run_id: str = "whole") -> tuple[float, float]:
        """Gives elapsed and CPU seconds."""
        request = Request(run_id=run_id, store=str(self.folder / "store"))
        local, before = LocalRun(*build_dag(flow), request), (time.perf_counter(), _cpu_seconds())
        local.run()
        taken = time.perf_counter() - before[0], _cpu_seconds() - before[1]
        written = pq.read_table(self.folder / "out.parquet")
        if written["signature"].to_pylist() != self.expected[: self.written_rows]:
            raise SystemExit("A run wrote other rows than plain Python gives.")
        (self.folder / "out.parquet").unlink()
        return taken

    def fail(self, fault: str) -> None:
        """In a process of its own, which the fault may kill."""
        if child := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status != (-signal.SIGKILL if fault == "kill" else 3):
                raise SystemExit(f"The run did not fail as planned: its status was {status}.")
            return
        status = 1
        try:
            os.environ[FAULT] = str(os.getpid()) if fault == "kill" else fault
            tempfile.tempdir = str(self.folder)  # A killed run leaves its scratch folder.
            self.run(self.flow(), "failing")
        except FlowError:
            status = 3
        finally:
            os._exit(status)

    def write_input(self, rows: int) -> None:
        self.written_rows = rows
        table = pa.table({"id": range(rows), "text": [text_of(n) for n in range(rows)]})
        pq.write_table(table, self.folder / "posts.parquet")


def _cpu_seconds() -> float:
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


if __name__ == "__main__":
    main()
