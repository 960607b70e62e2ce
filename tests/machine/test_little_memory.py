from datetime import UTC, datetime

import duckdb
import pytest

from airflow_flowopt.engines.duckdb.session import session

# A list is held whole: this one takes 80 MB.
HUNGRY = "SELECT len(list(range)) AS n, current_setting('threads') AS threads FROM range(10000000)"


@pytest.fixture
def small(tmp_path):
    with session(tmp_path, datetime.now(UTC), 2, "32MiB", "") as opened:
        yield opened


def settings_of(opened):
    return opened.rows("SELECT current_setting('threads')")[0][0], opened.memory_limit()


def test_a_query_that_runs_out_of_memory_runs_again_with_more(small):
    small.memory_in_need = 2**30
    assert small.rows(small.save_with_room(HUNGRY).sql) == [(10_000_000, 1)]
    assert settings_of(small) == (2, 2**30)


def test_a_limit_that_was_set_holds(small):
    with pytest.raises(duckdb.OutOfMemoryException):
        small.save_with_room(HUNGRY)
    assert settings_of(small) == (2, 32 * 2**20)
