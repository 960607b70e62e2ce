"""Seeded, made-up call records of three weeks, with a few crowds in the last."""

import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

REGIONS = ("centre", "stadium", *(f"district {number}" for number in range(1, 19)))
TOWERS = [(tower, REGIONS[tower % len(REGIONS)]) for tower in range(200)]
START, DAYS = datetime(2024, 1, 1), 21
BUSY_HOURS = (2, 2, 2, 2, 2, 2, 3, 4, 5, 5, 5, 5, 6, 6, 5, 5, 5, 6, 6, 6, 5, 4, 3, 2)
CROWDS = (("stadium", 19, 20), ("centre", 16, 12), ("district 7", 18, 9))
"""Region, day from the start, and hour."""
SHARE_IN_CROWDS = 0.005


def make_calls(count: int, seed: int = 7) -> Iterator[tuple[int, int, datetime, int]]:
    """User, tower, start and seconds."""
    rng = random.Random(seed)
    for hour in rng.choices(range(24), BUSY_HOURS, k=count):
        tower, day = rng.randrange(len(TOWERS)), rng.randrange(DAYS)
        if rng.random() < SHARE_IN_CROWDS:
            region, day, hour = rng.choice(CROWDS)
            tower = rng.choice([number for number, own in TOWERS if own == region])
        start = START + timedelta(days=day, hours=hour, seconds=rng.randrange(3600))
        yield rng.randrange(count // 50 + 1), tower, start, round(rng.expovariate(1 / 120))


def ensure_data(connection: Any, count: int) -> None:
    """In the transaction of a psycopg connection, which its caller commits."""
    connection.execute("SELECT pg_advisory_xact_lock(hashtext('peaks_data'))")
    connection.execute(
        "CREATE TABLE IF NOT EXISTS peaks_towers (tower_id int PRIMARY KEY, region text NOT NULL); "
        "CREATE TABLE IF NOT EXISTS peaks_calls "
        "(user_id bigint, tower_id int, started_at timestamp, seconds int)"
    )
    if connection.execute("SELECT count(*) FROM peaks_calls").fetchone() == (count,):
        return
    connection.execute("TRUNCATE peaks_towers, peaks_calls")
    for table, rows in ("peaks_towers", TOWERS), ("peaks_calls", make_calls(count)):
        with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    connection.execute("ANALYZE peaks_towers, peaks_calls")
