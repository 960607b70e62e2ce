"""Which algorithm, on how many nodes, for each stage of a set-similarity join?

The join finds titles that share most of their words, in three stages with two algorithms each.
Every combination gives the same rows, so the choice is one of time and money alone.

The seconds and prices below are the PUBLISHED FIGURES for an Amazon EMR cluster, from
R. Wrembel's seminar slides on open issues in ETL optimization (UPC, 2019), which credit Vernica,
Carey and Li (SIGMOD 2010). They are not measurements of this code, which works through the parts
of its "nodes" in turn, on a small made-up table, and costs nothing.

    flowopt explain dags_examples/similarity_join.py --budget 0.12
    flowopt explain dags_examples/similarity_join.py --deadline 300
    flowopt run dags_examples/similarity_join.py --budget 0.12
"""

import heapq
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from math import ceil
from pathlib import Path
from zlib import crc32

import pyarrow as pa

from airflow_flowopt import Flow, one_of, option, param, udf

DOLLARS_A_NODE_HOUR = 0.2
PUBLISHED_SECONDS = {
    "BTO": {2: 191.98, 4: 125.51, 8: 91.85, 10: 84.02},
    "OPTO": {2: 175.39, 4: 115.36, 8: 94.82, 10: 92.80},
    "BK": {2: 753.39, 4: 371.08, 8: 198.70, 10: 164.57},
    "PK": {2: 682.51, 4: 330.47, 8: 178.88, 10: 145.01},
    "BRJ": {2: 255.35, 4: 162.53, 8: 107.28, 10: 101.54},
    "OPRJ": {2: 97.11, 4: 74.32, 8: 58.35, 10: 58.11},
}
THRESHOLD = Fraction(4, 5)
"""The least Jaccard similarity of two titles' sets of words."""
PAIRS = pa.schema(
    [
        ("left_id", pa.int64()),
        ("right_id", pa.int64()),
        ("left_title", pa.string()),
        ("right_title", pa.string()),
    ]
)


@dataclass
class Title:
    id: int
    title: str


@udf(pure=True)
def titles(count: int) -> Iterator[Title]:
    """Seeded titles, of which a fifth repeat an earlier one with a word changed or added."""
    rng, made = random.Random(7), []
    for number in range(count):
        words = [f"w{int(rng.paretovariate(0.3)) % 5000}" for _ in range(rng.randint(8, 16))]
        if made and rng.random() < 0.2:
            words = rng.choice(made)[rng.randint(0, 1) :] + words[:1]
        made.append(words)
        yield Title(number, " ".join(words))


@udf(pure=True)
def basic_ordering(records: pa.Table, nodes: int) -> pa.Table:
    """BTO: each node counts its words, and a second phase sorts on every node and merges."""
    runs = (sorted((n, word) for word, n in part.items()) for part in _counts(records, nodes))
    return _with_ranks(records, [word for _, word in heapq.merge(*runs)])


@udf(pure=True)
def one_phase_ordering(records: pa.Table, nodes: int) -> pa.Table:
    """OPTO: one node gathers the counts, and sorts them in its memory."""
    counts = sum(_counts(records, nodes), Counter())
    return _with_ranks(records, sorted(counts, key=lambda word: (counts[word], word)))


@udf(pure=True)
def basic_kernel(records: pa.Table, nodes: int) -> pa.Table:
    """BK: a nested loop over the records that have a rare word in common."""
    sets, found = _sets(records), set()
    for part in _by_prefix(sets, nodes):
        for group in part.values():
            found.update((a, b) for (a, _), (b, _) in combinations(group, 2) if _alike(sets, a, b))
    return _with_partners(records, found)


@udf(pure=True)
def indexed_kernel(records: pa.Table, nodes: int) -> pa.Table:
    """PK: probes from short to long, and skips pairs that lengths or positions rule out."""
    sets, found = _sets(records), set()
    for part in _by_prefix(sets, nodes):
        for group in part.values():
            index = []
            for probe, place in sorted(group, key=lambda entry: len(sets[entry[0]])):
                size = len(sets[probe])
                index = [entry for entry in index if len(sets[entry[0]]) >= THRESHOLD * size]
                for other, its_place in index:
                    # A similar pair passes this test at the first word that it has in common.
                    needed = THRESHOLD / (1 + THRESHOLD) * (size + len(sets[other]))
                    possible = min(size - place, len(sets[other]) - its_place)
                    if possible >= needed and _alike(sets, probe, other):
                        found.add((min(probe, other), max(probe, other)))
                index.append((probe, place))
    return _with_partners(records, found)


@udf(pure=True)
def basic_join(records: pa.Table, nodes: int) -> pa.Table:
    """BRJ: one phase sends each half of a pair to its record, and another joins the halves."""
    rows = records.to_pylist()
    wanted = _dealt(((half, pair) for pair in _pairs(rows) for half in pair), nodes, lambda w: w[0])
    halves = []
    for own, asked in zip(_dealt(rows, nodes, lambda row: row["id"]), wanted, strict=True):
        title_of = {row["id"]: row["title"] for row in own}
        halves += [(pair, half, title_of[half]) for half, pair in asked]
    return _joined(halves, nodes)


@udf(pure=True)
def one_phase_join(records: pa.Table, nodes: int) -> pa.Table:
    """OPRJ: every node has all the pairs, so one pass over its records gives their halves."""
    rows, pairs_of = records.to_pylist(), defaultdict(list)
    for pair in _pairs(rows):
        for half in pair:
            pairs_of[half].append(pair)
    halves = ((pair, row["id"], row["title"]) for row in rows for pair in pairs_of[row["id"]])
    return _joined(halves, nodes)


def _dealt(items: Iterable, nodes: int, key: Callable) -> list[list]:
    parts = [[] for _ in range(nodes)]
    for item in items:
        parts[crc32(repr(key(item)).encode()) % nodes].append(item)
    return parts


def _counts(records: pa.Table, nodes: int) -> list[Counter]:
    words = (word for title in records["title"].to_pylist() for word in set(title.split()))
    return [Counter(part) for part in _dealt(words, nodes, str)]


def _with_ranks(records: pa.Table, rarest_first: list[str]) -> pa.Table:
    rank = {word: number for number, word in enumerate(rarest_first)}
    ranks = [sorted({rank[word] for word in t.split()}) for t in records["title"].to_pylist()]
    return records.append_column("ranks", pa.array(ranks, pa.list_(pa.int64())))


def _sets(records: pa.Table) -> dict[int, list[int]]:
    return dict(zip(records["id"].to_pylist(), records["ranks"].to_pylist(), strict=True))


def _by_prefix(sets: dict[int, list[int]], nodes: int) -> list[dict[int, list]]:
    """Two similar sets must share one of their few rarest words."""
    parts = [defaultdict(list) for _ in range(nodes)]
    for record, ranks in sorted(sets.items()):
        for place, rank in enumerate(ranks[: len(ranks) - ceil(THRESHOLD * len(ranks)) + 1]):
            parts[rank % nodes][rank].append((record, place))
    return parts


def _alike(sets: dict[int, list[int]], first: int, second: int) -> bool:
    common = len(set(sets[first]).intersection(sets[second]))
    return common >= THRESHOLD * (len(sets[first]) + len(sets[second]) - common)


def _with_partners(records: pa.Table, pairs: set[tuple[int, int]]) -> pa.Table:
    later = defaultdict(list)
    for first, second in sorted(pairs):
        later[first].append(second)
    partners = pa.array([later[each] for each in records["id"].to_pylist()], pa.list_(pa.int64()))
    return records.drop_columns("ranks").append_column("partners", partners)


def _pairs(rows: list[dict]) -> list[tuple[int, int]]:
    return [(row["id"], partner) for row in rows for partner in row["partners"]]


def _joined(halves: Iterable[tuple], nodes: int) -> pa.Table:
    rows = []
    for part in _dealt(halves, nodes, lambda half: half[0]):
        part.sort()
        for (pair, _, left), (_, _, right) in zip(part[::2], part[1::2], strict=True):
            rows.append((*pair, left, right))
    named = [dict(zip(PAIRS.names, row, strict=True)) for row in sorted(rows)]
    return pa.Table.from_pylist(named, PAIRS)


def stage(step, **algorithms):
    options = (
        option(
            function,
            name=name,
            seconds=PUBLISHED_SECONDS[name],
            dollars_an_hour=DOLLARS_A_NODE_HOUR,
            degree_as="nodes",
        )
        for name, function in algorithms.items()
    )
    return one_of(*options, name=step)


flow = Flow(
    "similarity_join",
    schedule=None,
    tags=["flowopt", "example"],
    params={"folder": str(Path(tempfile.gettempdir()) / "flowopt-similarity"), "titles": 2_000},
)

(
    flow.source(titles.bind(count=param("titles")))
    .hint(rows=2_000)
    .apply(stage("token_ordering", BTO=basic_ordering, OPTO=one_phase_ordering))
    .apply(stage("pair_generation", BK=basic_kernel, PK=indexed_kernel))
    .apply(stage("record_join", BRJ=basic_join, OPRJ=one_phase_join))
    .write("{{ params.folder }}/similar_titles.parquet")
)

dag = flow.to_dag()
