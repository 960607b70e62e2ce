"""The ordering of a chain, against searches that are too plain to be wrong."""

from itertools import permutations
from math import inf, isfinite
from random import Random

import pytest

from airflow_flowopt.optimizer.sequencing import Job, best_order, price, ranked_orders
from benchmarks.ordering.baselines import greedy, swap
from benchmarks.ordering.instances import PUBLISHED_GRAPHS, published_chain, random_chain

both_objectives = pytest.mark.parametrize("objective", ["sum", "bottleneck"])


def job(cost, selectivity, *after, cap=inf):
    return Job(cost, selectivity, frozenset(after), cap)


def awkward_chain(seed, size):
    """Round numbers make ties, which is where a dominance rule would go wrong."""
    rng = Random(seed)
    density, capped = rng.choice([0, 0.15, 0.4]), rng.choice([0, 0.3, 0.9])
    return [
        job(
            rng.choice([0, 1, 1, 2, 5, rng.uniform(0, 9)]),
            rng.choice([0, *[0.1, 0.5, 0.5, 1, 1, 1, 2, 3, rng.uniform(0.1, 2)] * 3]),
            *(i for i in range(j) if rng.random() < density),
            cap=rng.choice([0, 0.25, 0.5, 1, 2]) if rng.random() < capped else inf,
        )
        for j in range(size)
    ]


def is_valid(jobs, order):
    return sorted(order) == list(range(len(jobs))) and all(
        jobs[j].after <= set(order[:at]) for at, j in enumerate(order)
    )


def score(jobs, order, objective):
    """The price, then the sum that breaks its ties, free of rounding noise."""
    rows, seconds = 1.0, [0.0]
    for j in order:
        seconds.append(jobs[j].cost * min(rows, jobs[j].cap))
        rows *= jobs[j].selectivity
    first = sum(seconds) if objective == "sum" else max(seconds)
    return round(first, 9), round(sum(seconds), 9)


def plain_optimum(jobs, combine=lambda a, b: a + b, limit=inf):
    layer = {frozenset(): (0.0, 1.0)}
    for _ in jobs:
        longer = {}
        for done, (paid, rows) in layer.items():
            for j, each in enumerate(jobs):
                seconds = each.cost * min(rows, each.cap)
                if j not in done and each.after <= done and seconds <= limit:
                    entry = (combine(paid, seconds), rows * each.selectivity)
                    longer[done | {j}] = min(entry, longer.get(done | {j}, entry))
        layer = longer
    return layer.popitem()[1][0]


def test_the_surveys_example():
    jobs = [job(1, 1), job(10, 1, 0), job(1, 0.1, 0, 1), job(1, 1, 0), job(5, 0.15, 0, 3)]
    assert price(jobs, range(5)) == pytest.approx(12.6)
    assert best_order(jobs) == [0, 3, 4, 1, 2]
    assert price(jobs, best_order(jobs)) == pytest.approx(8.65)


def test_a_capped_job_goes_first_only_when_rows_repeat():
    jobs = [job(1, 0.5), job(10, 0.5, cap=10)]
    assert price(jobs, [0, 1], rows=1000) == 1100
    assert price(jobs, [0, 1], rows=1000, objective="bottleneck") == 1000
    assert best_order(jobs, rows=1000) == [1, 0]
    assert best_order(jobs, rows=10) == [0, 1]


@both_objectives
def test_the_best_few_orders_match_brute_force(objective):
    for seed in range(150):
        jobs = awkward_chain(seed, seed % 7)
        valid = [order for order in permutations(range(len(jobs))) if is_valid(jobs, order)]
        best_at_price = dict(sorted((score(jobs, o, objective) for o in valid), reverse=True))
        ranked = ranked_orders(jobs, 1.0, objective, 4)
        assert ranked[0] == best_order(jobs, 1.0, objective)
        assert all(tuple(order) in valid for order in ranked)
        assert [score(jobs, o, objective) for o in ranked] == sorted(best_at_price.items())[:4]


def test_the_sum_is_optimal_up_to_twenty_jobs_at_any_effort():
    chains = [awkward_chain(seed, 9) for seed in range(150)]
    chains += [random_chain(Random(s), 20, 2, growing=0.3, capped=s % 3 / 2) for s in range(9)]
    for jobs in chains:
        order = best_order(jobs, effort=0)
        assert is_valid(jobs, order)
        assert price(jobs, order) == pytest.approx(plain_optimum(jobs), rel=1e-10)


def test_the_bottleneck_is_optimal_and_then_the_sum():
    chains = [awkward_chain(seed, 9) for seed in range(100)]
    chains += [random_chain(Random(s), 12, 1, growing=0.7, capped=s % 2 / 2) for s in range(20)]
    for jobs in chains:
        order = best_order(jobs, objective="bottleneck", effort=0)
        peak = plain_optimum(jobs, max)
        assert is_valid(jobs, order)
        assert price(jobs, order, objective="bottleneck") == pytest.approx(peak, rel=1e-10)
        assert price(jobs, order) == pytest.approx(plain_optimum(jobs, limit=peak * (1 + 1e-11)))


def test_long_constrained_chains_come_close_to_the_optimum():
    for seed in range(6):
        jobs = random_chain(Random(seed), 40, 5, growing=0.3, capped=seed % 2 / 3)
        assert price(jobs, best_order(jobs)) <= plain_optimum(jobs) * 1.005


@both_objectives
@pytest.mark.parametrize("effort", [0, 0.2])
def test_long_chains_are_valid_repeatable_and_no_worse_than_written(objective, effort):
    mixed = random_chain(Random(1), 120, 2, growing=0.3, neutral=0.3, capped=0.3)
    for jobs in [mixed, *(awkward_chain(seed, 40) for seed in range(8))]:
        order = best_order(jobs, 1.0, objective, effort=effort)
        assert is_valid(jobs, order)
        assert order == best_order(jobs, 1.0, objective, effort=effort)
        assert score(jobs, order, objective) <= score(jobs, range(len(jobs)), objective)


@both_objectives
def test_a_long_chain_has_alternatives_at_rising_prices(objective):
    jobs = random_chain(Random(2), 40, 1)
    ranked = ranked_orders(jobs, 1.0, objective, 3)
    prices = [price(jobs, order, 1.0, objective) for order in ranked]
    assert all(is_valid(jobs, order) for order in ranked)
    assert prices[0] < prices[1] < prices[2]
    assert ranked_orders(jobs, 1.0, objective, 0) == []


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        pytest.param([job(5, 1), job(1, 1), job(3, 1)], [0, 1, 2], id="no job drops rows"),
        pytest.param([job(0, 2), job(0, 0.5)], [0, 1], id="free jobs"),
        pytest.param([job(0.3, 0.7), job(0.1, 0.9)], [0, 1], id="equal ranks"),
        pytest.param([job(0, 1), job(9, 1), job(1, 0.5)], [0, 2, 1], id="a free job stays"),
        pytest.param([job(9, 1, cap=0.1), job(9, 1), job(1, 0.5)], [0, 2, 1], id="so does a cap"),
        pytest.param([job(9, 2), job(1, 0.5), job(0.1, 0)], [2, 0, 1], id="no rows are left"),
        pytest.param(
            [job(9, 1), job(5, 1), job(1, 0.5, 1), job(5, 1), job(1, 0.5, 3)],
            [1, 2, 3, 4, 0],
            id="equal pairs",
        ),
    ],
)
def test_nothing_moves_without_a_gain(jobs, expected):
    assert best_order(jobs) == expected


@both_objectives
def test_a_chain_written_in_its_best_order_is_left_alone(objective):
    for seed in range(60):
        jobs = awkward_chain(seed, 10)
        order = best_order(jobs, 1.0, objective)
        rewritten = [
            job(each.cost, each.selectivity, *map(order.index, each.after), cap=each.cap)
            for each in (jobs[j] for j in order)
        ]
        assert best_order(rewritten, 1.0, objective) == list(range(10))


@both_objectives
def test_row_counts_may_leave_the_range_of_floats(objective):
    jobs = [job(1, 1e10)] * 40 + [job(1, 1e-10)] * 40
    assert isfinite(price(jobs, range(80), 1.0, objective))
    assert price(jobs, best_order(jobs, 1.0, objective), 1.0, objective) == pytest.approx(1)
    down_and_up = [*reversed(jobs), job(7, 1)]
    assert price(down_and_up, range(81)) == pytest.approx(8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: job(-1, 1), "no negative number"),
        (lambda: job(1, float("nan")), "finite cost and selectivity"),
        (lambda: best_order([job(1, 1, 1), job(1, 1)]), "only follow earlier jobs"),
        (lambda: best_order([job(1, 1)], rows=inf), "finite number of rows"),
        (lambda: best_order([job(1, 1)], objective="speed"), "'sum' or 'bottleneck'"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.skipif(not PUBLISHED_GRAPHS.is_dir(), reason="the published graphs are absent")
def test_published_graphs():
    for path in sorted(PUBLISHED_GRAPHS.glob("P*.txt")):
        jobs = published_chain(Random(path.name), path, growing=0.2)
        order = best_order(jobs)
        assert is_valid(jobs, order)
        if len(jobs) <= 25:
            target = plain_optimum(jobs)
        else:
            target = min(price(jobs, greedy(jobs)), price(jobs, swap(jobs)))
        assert price(jobs, order) <= target * (1 + 1e-10), path.name
