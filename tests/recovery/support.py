"""Counts calls and makes faults through files, which every process sees."""

import os
import signal
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_flowopt import FlowError


class Script:
    def __init__(self, folder):
        self.calls_file, self.fault_file = str(folder / "calls.log"), str(folder / "fault")

    def note(self, value):
        with open(self.calls_file, "a") as file:
            file.write(f"{value}\n")

    def fail_if_asked(self):
        if os.path.exists(self.fault_file):
            raise OSError("not yet")

    def kill_if_asked(self):
        if os.path.exists(self.fault_file):
            os.unlink(self.fault_file)
            os.kill(os.getpid(), signal.SIGKILL)

    def ask_for_fault(self):
        open(self.fault_file, "w").close()

    def calls(self):
        """Those since the last look."""
        if not os.path.exists(self.calls_file):
            return Counter()
        with open(self.calls_file) as file:
            found = Counter(file.read().splitlines())
        os.unlink(self.calls_file)
        return found

    def failing(self, here, flow, run_id="one", **request):
        """Run the flow up to its fault, and then mend that."""
        self.ask_for_fault()
        with pytest.raises(FlowError, match="not yet"):
            here.run(flow, run_id=run_id, **request)
        os.unlink(self.fault_file)


def put(here, name="input", /, **columns):
    pq.write_table(pa.table(columns), here.folder / f"{name}.parquet")


def each_once(values):
    return Counter(map(str, values))


def stored(here, pattern="*.parquet"):
    return sorted((here.folder / "store").rglob(pattern))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_byte(path, near):
    """Leaves a file that still reads, with another value in it."""
    content = bytearray(path.read_bytes())
    content[content.index(near)] ^= 1
    path.write_bytes(content)


def command(*arguments, **popen):
    program = "from airflow_flowopt.cli.main import main; main()"
    return subprocess.Popen([sys.executable, "-c", program, *arguments], **popen)


def events(local, kind):
    """Those of the last run that the statistics hold."""
    records = local.history().runs()[-1].records
    return [event for record in records for event in record.events if event.kind == kind]
