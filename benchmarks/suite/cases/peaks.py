"""The peaks example: crowds in call records that lie in PostgreSQL."""

from functools import partial

from benchmarks.harness.dag_files import EXAMPLES
from benchmarks.suite.case import DAGS, Case, Data, Place
from benchmarks.suite.tables import BASELINES_IMPORT, taken_table
from dags_examples.peaks_data import ensure_data


def prepare(place: Place, calls: int, seed: int) -> Data:
    with place.database.connect() as connection, connection.transaction():
        ensure_data(connection, calls, seed)
    # With the example's own ratio, a large input would leave only two rows to compare.
    params = {"calls": calls, "seed": seed, "least_ratio": 1.0, "folder": str(place.folder)}
    return Data(params, partial(taken_table, place.database, "peaks_events"))


CASES = (
    Case(
        name="peaks",
        flow_file=EXAMPLES / "peaks.py",
        flow_id="peaks",
        files=(EXAMPLES / "peaks_data.py", DAGS / "peaks_baselines.py", *BASELINES_IMPORT),
        sizes={"warm-up": 20_000, "small": 200_000, "large": 25_000_000},
        prepare=prepare,
        has_functions=True,
        fastest_engine={"small": "polars", "large": "polars"},
    ),
)
