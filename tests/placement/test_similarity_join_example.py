"""The published table of three stages, and the small algorithms that stand behind it."""

import json
import re
from itertools import combinations, product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_flowopt.cli.main import main
from dags_examples import similarity_join as example

pytestmark = pytest.mark.usefixtures("here")
FILE = str(Path(example.__file__))
STAGES = {"token_ordering": ("BTO", "OPTO"), "pair_generation": ("BK", "PK")}
STAGES["record_join"] = ("BRJ", "OPRJ")


def explained(capsys, *options):
    main(["explain", FILE, "--json", *options])
    return json.loads(capsys.readouterr().out)


def every_plan():
    """Seconds, dollars and the options' names."""
    table = example.PUBLISHED_SECONDS
    stages = [
        [(s, s * 0.2 * n / 3600, f"{name}@{n}") for name in names for n, s in table[name].items()]
        for names in STAGES.values()
    ]
    for parts in product(*stages):
        seconds, dollars, names = zip(*parts, strict=True)
        yield sum(seconds), sum(dollars), dict(zip(STAGES, names, strict=True))


def similar_pairs(count):
    titles = [(title.id, title.title, set(title.title.split())) for title in example.titles(count)]
    return [
        {"left_id": a, "right_id": b, "left_title": left, "right_title": right}
        for (a, left, ours), (b, right, theirs) in combinations(titles, 2)
        if 5 * len(ours & theirs) >= 4 * len(ours | theirs)
    ]


def test_twelve_cents_buy_the_published_plan(capsys):
    found = explained(capsys, "--budget", "0.12")
    assert list(found["choices"].values()) == ["OPTO@4", "PK@10", "OPRJ@2"]
    assert found["estimate"]["seconds"] == pytest.approx(357.48, abs=0.005)
    assert found["estimate"]["dollars"] == pytest.approx(0.116987, abs=1e-6)
    plans = list(every_plan())
    front = [p for p in plans if not any(o[0] < p[0] and o[1] <= p[1] for o in plans)]
    assert [point["choices"] for point in found["pareto"]] == [p[2] for p in sorted(front)]
    assert [p["choices"] for p in found["pareto"] if p["chosen"]] == [found["choices"]]


def test_a_deadline_buys_the_cheapest_plan_that_keeps_it(capsys):
    expected = min((p for p in every_plan() if p[0] <= 320), key=lambda p: p[1])
    assert explained(capsys, "--deadline", "320")["choices"] == expected[2]


def test_ten_cents_are_refused_with_the_least_that_would_do(here, capsys):
    with pytest.raises(SystemExit):
        main(["run", FILE, "--budget", "0.10", "--param", f"folder={here.folder}"])
    log, message = capsys.readouterr()
    assert "rows out" not in log
    needed = re.search(r"nearest that can be met is a budget of \$([\d.]+)", message)[1]
    cheapest = min(every_plan(), key=lambda p: p[1])
    assert float(needed) == pytest.approx(cheapest[1], rel=1e-4)
    assert explained(capsys, "--budget", needed)["choices"] == cheapest[2]


def test_a_run_keeps_one_budget_over_its_stages(here, capsys):
    settings = ["--param", f"folder={here.folder}", "--param", "titles=300"]
    main(["run", FILE, "--budget", "0.12", *settings])
    assert re.findall(r"takes (\S+)", capsys.readouterr().out) == ["OPTO@4", "PK@10", "OPRJ@2"]
    assert pq.read_table(here.folder / "similar_titles.parquet").to_pylist() == similar_pairs(300)


def test_verify_compares_the_chosen_algorithms_with_the_first(capsys):
    main(["verify", FILE, "--json", "--param", "titles=200"])
    assert {output["status"] for output in json.loads(capsys.readouterr().out)["outputs"]} == {
        "same"
    }


def test_every_combination_of_algorithms_gives_the_similar_pairs():
    records = pa.Table.from_pylist([vars(title) for title in example.titles(300)])
    expected = similar_pairs(300)
    assert len(expected) > 30
    orderings = example.basic_ordering, example.one_phase_ordering
    kernels = example.basic_kernel, example.indexed_kernel
    joins = example.basic_join, example.one_phase_join
    for order, pair, join, nodes in product(orderings, kernels, joins, (2, 10)):
        assert join(pair(order(records, nodes), nodes), nodes).to_pylist() == expected
