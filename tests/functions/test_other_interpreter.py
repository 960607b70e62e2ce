import enum
import functools
import math
import os
import sys
import threading
import time
import venv
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pandas as pd
import pytest

from airflow_flowopt import FlowError, resource, udf
from tests.functions.support import apply, numbers, run, source

OFFSET = 100
LOCK = threading.Lock()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment with nothing installed. OTHER_PYTHON may name another version."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    return os.environ.get("OTHER_PYTHON") or folder / "bin" / "python"


class Parity(enum.Enum):
    EVEN = "even"
    ODD = "odd"


@dataclass
class Report:
    value: int | None
    parity: Parity
    day: date


def is_even(n):
    return n == 0 or is_odd(n - 1)


@functools.lru_cache
def is_odd(n):
    return n != 0 and is_even(n - 1)


def test_a_function_travels_with_what_it_uses(python):
    factor = 3

    @udf(
        pure=True,
        python=python,
    )
    def report(x: int, day: date, extra: int) -> Report:
        import importlib.util

        assert not any(map(importlib.util.find_spec, ["airflow_flowopt", "pyarrow"]))
        value = math.floor(6 / x) * factor + OFFSET + extra
        return Report(value, Parity.EVEN if is_even(x) else Parity.ODD, day)

    result = run(report.bind(extra=1), "SELECT range, DATE '2024-01-02' FROM range(3)")
    assert result.errors == ["ZeroDivisionError: division by zero", None, None]
    assert result.values == [None, 119, 110]
    assert result.table["v1"].to_pylist() == [None, "odd", "even"]
    assert "in report: value = math.floor(6 / x)" in result.traces[0]


def test_records_resources_and_async_calls(python):
    def client(connection):
        return len(connection.password)

    @udf(external=True, concurrency=2, python=python)
    async def ask(report: Report, api) -> str:
        return f"{type(report).__name__} {report.parity is Parity.ODD} {api}"

    sql = "SELECT {'value': range, 'parity': 'odd', 'day': NULL::DATE} FROM range(4)"
    assert run(ask.bind(api=resource(client, "api")), sql).values == ["Report True 16"] * 4


def test_a_timeout_ends_the_interpreter_and_the_next_row_gets_another(python):
    @udf(timeout=0.5, python=python)
    def slow(x: int) -> int:
        time.sleep(60 * x)
        return x

    assert run(slow, "VALUES (1), (0)").values == [None, 0]


def test_a_source(python, tmp_path):
    @udf(python=python)
    def rows():
        for n in range(3):
            yield {"n": n}

    assert source(rows, tmp_path).to_pydict() == {"n": [0, 1, 2]}


def test_pandas():
    @udf(python=sys.executable)
    def totals(frame: pd.DataFrame):
        return frame.groupby("g").sum()

    @udf(python=sys.executable)
    def successor(x: pd.Series) -> Annotated[pd.Series, int]:
        return x + 1

    sql = f"SELECT * FROM (VALUES ('a', {2**53}), ('a', 1), ('b', NULL)) AS t(g, v)"
    assert apply(totals, sql).to_pydict() == {"g": ["a", "b"], "v": [2**53 + 1, 0]}
    assert run(successor, f"VALUES ({2**53}), (NULL)").values == [2**53 + 1, None]


def test_what_goes_wrong_is_said(python, tmp_path):
    def uses_pandas(x: int) -> bool:
        return pd.isna(x)

    def uses_lock(x: int) -> bool:
        return LOCK.locked()

    def exits(x: int) -> bool:
        os._exit(3)

    for function, interpreter, message in [
        (uses_pandas, python, "could not start in .* No module named 'pandas'"),
        (uses_lock, python, "'LOCK', which uses_lock uses, cannot be sent"),
        (exits, python, "exited with status 3"),
        (exits, tmp_path / "missing", "cannot be run: No such file"),
    ]:
        with pytest.raises(FlowError, match=message):
            run(udf(python=interpreter)(function), numbers(1))
