"""Seeded faults. For the full run: FAULTS=200 pytest -s tests/faults -k seeded"""

import itertools
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import pytest

from tests.faults.flows import SCENARIOS
from tests.faults.site import new_site
from tests.faults.trial import KINDS, Trial

FAULTS = int(os.environ.get("FAULTS", 10))
FIRST_SEED = int(os.environ.get("FAULTS_SEED", 0))
SIDE_BY_SIDE = 3

pytestmark = [
    pytest.mark.scheduler,
    pytest.mark.skipif(sys.platform != "linux", reason="Orphans are looked for in /proc."),
]


@pytest.fixture(scope="module")
def sites(tmp_path_factory, postgres_cluster, s3_server):
    with ExitStack() as stack:
        folders = (tmp_path_factory.mktemp("site") for _ in range(SIDE_BY_SIDE))
        yield [stack.enter_context(new_site(folder, postgres_cluster)) for folder in folders]


def seeded_trial(site, seed):
    random, names = Random(seed), list(SCENARIOS)
    trial = Trial(site, seed, names[seed % len(names)], store_is_remote=random.random() < 0.3)
    possible = [*trial.possible(), "killed", "truncated"]
    resumes = seed % 7 != 5  # Some runs are given up, and only cleaned away.
    trial.run(random.sample(possible, random.randint(2, 4) if resumes else 1), resumes)
    if not resumes:
        trial.struck.clear()
    return trial


def test_seeded_faults_change_no_row_and_leave_nothing(sites):
    seeds, results, failures = itertools.count(FIRST_SEED), [], []

    def run_trials(site):
        while sum(trial.struck.total() for trial in results) < FAULTS and len(failures) < 8:
            try:
                results.append(seeded_trial(site, next(seeds)))
            except AssertionError as failure:
                failures.append(str(failure))
                print("FAILED", failure, flush=True)

    with ThreadPoolExecutor(len(sites)) as pool:
        list(pool.map(run_trials, sites))

    struck = sum((trial.struck for trial in results), Counter())
    print(f"\n{struck.total()} faults struck in {len(results)} runs")
    print(f"{sum(trial.refusals for trial in results)} runs stopped for a record that was cut")
    print(*(f"{count:5} {kind}" for kind, count in sorted(struck.items())), sep="\n")
    assert not failures, "\n\n".join(failures)
    if FAULTS >= 200:
        kinds = [kind for kind in KINDS if sites[0].has_disks or "full" not in kind]
        assert all(any(name.startswith(kind) for name in struck) for kind in kinds)


@pytest.mark.parametrize(
    ("sabotage", "scenario", "kind", "noticed"),
    [
        (
            "forget_commits",
            "several_tasks",
            "dropped after commit",
            "table appended is neither old nor new",
        ),
        ("write_in_place", "one_task", "", "out/.* is neither old nor new"),
        ("publish_nothing", "one_task", "", "a false success"),
        ("let_workers_live", "one_task", "killed among workers", "a worker is orphaned"),
        ("sweep_no_scratch", "one_task", "killed among workers", "left after clean-up: .'tmp/"),
    ],
)
def test_a_product_that_is_broken_on_purpose_is_caught(sites, sabotage, scenario, kind, noticed):
    trial = Trial(sites[0], 0, scenario, store_is_remote=False, sabotage=sabotage)
    with pytest.raises(AssertionError, match=f"^{noticed}"):
        trial.run([kind] if kind else [])
