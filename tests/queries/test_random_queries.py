"""FLOWOPT_QUERY_SEEDS=0-5000 runs more."""

import os

import duckdb
import pytest

from tests.queries.generator import random_query

_SEEDS = range(*map(int, os.environ.get("FLOWOPT_QUERY_SEEDS", "0-25").split("-")))


@pytest.mark.parametrize("seed", _SEEDS)
def test_a_random_query_gives_duckdbs_answer(oracle, seed):
    query, ordered = random_query(seed)
    try:
        oracle.expected(query)
    except duckdb.Error:
        return
    oracle.check(query, ordered=ordered)
