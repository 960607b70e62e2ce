"""Seeded, made-up call records of three weeks, with a few crowds in the last."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from select import select
from typing import Any

REGIONS = ("centre", "stadium", *(f"district {number}" for number in range(1, 19)))
TOWERS = [(tower, REGIONS[tower % len(REGIONS)]) for tower in range(200)]
START, DAYS = datetime(2024, 1, 1), 21
BUSY_HOURS = (2, 2, 2, 2, 2, 2, 3, 4, 5, 5, 5, 5, 6, 6, 5, 5, 5, 6, 6, 6, 5, 4, 3, 2)
CROWDS = (("stadium", 19, 20), ("centre", 16, 12), ("district 7", 18, 9))
"""Region, day from the start, and hour."""
SHARE_IN_CROWDS = 0.005

_BATCH_ROWS = 100_000
# COPY's binary format, in which a time counts from the year 2000.
_HEADER, _TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_START_SECONDS = (START - datetime(2000, 1, 1)) // timedelta(seconds=1)
_TYPES = {"user_id": ">i8", "tower_id": ">i4", "started_at": ">i8", "seconds": ">i4"}


def ensure_data(connection: Any, count: int, seed: int) -> None:
    """In the transaction of a psycopg connection, which its caller commits."""
    label = f"{count:d} made-up calls from the seed {seed:d}"
    connection.execute("SELECT pg_advisory_xact_lock(hashtext('peaks_data'))")
    found = connection.execute("SELECT obj_description(to_regclass('peaks_calls'), 'pg_class')")
    if found.fetchone() == (label,):
        return
    connection.execute(
        "CREATE TABLE IF NOT EXISTS peaks_towers (tower_id int PRIMARY KEY, region text NOT NULL); "
        "CREATE TABLE IF NOT EXISTS peaks_calls "
        "(user_id bigint, tower_id int, started_at timestamp, seconds int); "
        f"TRUNCATE peaks_towers, peaks_calls; COMMENT ON TABLE peaks_calls IS '{label}'"
    )
    with connection.cursor().copy("COPY peaks_towers FROM STDIN") as copy:
        for tower in TOWERS:
            copy.write_row(tower)
    with connection.cursor().copy("COPY peaks_calls FROM STDIN (FORMAT binary, FREEZE)") as copy:
        copy.write(_HEADER)
        for batch in _calls(count, seed):
            copy.write(_binary(batch))
            while connection.pgconn.flush():  # Or all that the server has yet to take piles up.
                select([], [connection], [])
        copy.write(_TRAILER)
    connection.execute("ANALYZE peaks_towers, peaks_calls")


def _calls(count: int, seed: int) -> Iterator[dict[str, Any]]:
    """In batches, with an array for each column."""
    import numpy as np

    rng, hours = np.random.default_rng(seed), np.repeat(np.arange(24), BUSY_HOURS)
    for first in range(0, count, _BATCH_ROWS):
        size = min(_BATCH_ROWS, count - first)
        tower = rng.integers(len(TOWERS), size=size)
        hour = rng.integers(DAYS, size=size) * 24 + rng.choice(hours, size)
        for region, day, hour_of_day in CROWDS:
            crowd = rng.integers(size, size=round(size * SHARE_IN_CROWDS / len(CROWDS)))
            tower[crowd] = rng.choice([n for n, own in TOWERS if own == region], len(crowd))
            hour[crowd] = day * 24 + hour_of_day
        yield {
            "user_id": rng.integers(count // 50 + 1, size=size),
            "tower_id": tower,
            "started_at": (_START_SECONDS + hour * 3600 + rng.integers(3600, size=size)) * 10**6,
            "seconds": rng.exponential(120, size).round(),
        }


def _binary(batch: dict[str, Any]) -> bytes:
    """A row is its number of fields, and then each field after its length."""
    import numpy as np

    fields = [(name, [("length", ">i4"), ("value", kind)]) for name, kind in _TYPES.items()]
    rows = np.empty(len(batch["user_id"]), [("fields", ">i2"), *fields])
    rows["fields"] = len(fields)
    for name, kind in _TYPES.items():
        rows[name]["length"], rows[name]["value"] = np.dtype(kind).itemsize, batch[name]
    return rows.tobytes()
