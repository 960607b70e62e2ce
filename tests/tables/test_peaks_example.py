"""The peaks example gives what plain Python does, and filters its regions at the source."""

import re
from collections import defaultdict
from datetime import date
from fractions import Fraction

import pytest

from airflow_flowopt.cli.main import main
from benchmarks.harness.dag_files import EXAMPLES
from dags_examples.peaks_data import TOWERS

CALLS = 30_000


def expected_events(calls):
    people, region_of = defaultdict(set), dict(TOWERS)
    for user, tower, start, _ in calls:
        if region_of[tower] in ("centre", "stadium"):
            people[region_of[tower], start.date(), start.hour].add(user)
    training = defaultdict(list)
    for (region, day, hour), users in people.items():
        if day < date(2024, 1, 15):
            training[region, hour].append(len(users))
    for (region, day, hour), users in people.items():
        if day >= date(2024, 1, 15) and (usual := training.get((region, hour))):
            ratio = Fraction(len(users) * len(usual), sum(usual))
            if ratio >= 2:
                yield region, day, hour, len(users), int(ratio).bit_length() - 1


@pytest.mark.parametrize(
    "options", [[], ["--as-written"], ["--engine", "duckdb"], ["--engine", "postgres"]]
)
def test_it_finds_the_crowds(here, postgres, monkeypatch, capsys, options):
    monkeypatch.setenv("AIRFLOW_CONN_POSTGRES_DEFAULT", postgres.url)
    main(["run", str(EXAMPLES / "peaks.py"), "--param", f"calls={CALLS}", *options])
    events = sorted(postgres.rows("TABLE peaks_events"))
    calls = postgres.rows("TABLE peaks_calls")
    assert len(calls) == CALLS
    assert events == sorted(expected_events(calls))
    assert {("stadium", date(2024, 1, 20), 20), ("centre", date(2024, 1, 17), 12)} <= {
        event[:3] for event in events
    }
    if not options:
        log = "".join(capsys.readouterr())
        assert re.search(r"filter_region moved: runs ahead of .*'join_tower_id'", log)
        assert re.search(r"^filter_region: .*postgres", log, re.MULTILINE)
