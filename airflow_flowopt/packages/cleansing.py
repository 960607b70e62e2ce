"""Normalizers of text, and near-duplicate removal on datasketch."""

from __future__ import annotations

import re
import unicodedata
from typing import TYPE_CHECKING

from airflow_flowopt import FlowError, kinds, udf
from airflow_flowopt.authoring.steps import Rows
from airflow_flowopt.packages.libraries import library

if TYPE_CHECKING:
    import pyarrow as pa

SPACE_NORMALIZER = kinds.NORMALIZER.refine("space normalizer")
# These two do not commute with each other: folding takes some composed letters apart.
CASE_NORMALIZER = kinds.NORMALIZER.refine("case normalizer", commutes=[SPACE_NORMALIZER])
UNICODE_NORMALIZER = kinds.NORMALIZER.refine("Unicode normalizer", commutes=[SPACE_NORMALIZER])
WORD_COUNT_TEST = kinds.MAP.refine(
    "word count test", commutes=[SPACE_NORMALIZER, CASE_NORMALIZER, UNICODE_NORMALIZER]
)

_WORD = re.compile(r"\w+")
_WORDS_A_SHINGLE = 3
_HASHES = 128
_CHANCE_OF_A_MISS = 1e-6
_LEAST_SIMILARITY = 0.2
_FLAG = "_is_near_duplicate"


@udf(kind=SPACE_NORMALIZER, cost=1e-5)
def collapse_spaces(text: str | None) -> str | None:
    """One space for each run of whitespace, and none at the ends."""
    return text and " ".join(text.split())


@udf(kind=CASE_NORMALIZER, cost=3e-6)
def fold_case(text: str | None) -> str | None:
    return text and text.casefold()


@udf(kind=UNICODE_NORMALIZER, cost=3e-6)
def compose_unicode(text: str | None) -> str | None:
    """Unicode's NFC, in which a letter and its accent are one character."""
    return text and unicodedata.normalize("NFC", text)


@udf(kind=WORD_COUNT_TEST, cost=1e-6)
def has_words(text: str | None, at_least: int = 1) -> bool:
    return len((text or "").split(maxsplit=at_least)) >= at_least


@udf(pure=True, cost=5e-4)
def near_duplicates(table: pa.Table, similarity: float) -> pa.Table:
    """Flags each text that is like an earlier one which has no flag itself."""
    sketches = library("datasketch", "cleansing")
    texts = table.column(0)
    kept = sketches.MinHashLSH(num_perm=_HASHES, params=_bands(similarity))
    sketch = sketches.MinHash(num_perm=_HASHES)
    flags = []
    for row, text in enumerate(texts):
        ours = _shingles(text.as_py())
        sketch.clear()
        sketch.update_batch([shingle.encode() for shingle in ours])
        # The index only proposes, so no text is dropped on an estimate.
        others = (_shingles(texts[other].as_py()) for other in kept.query(sketch))
        flags.append(any(len(ours & each) / len(ours | each) >= similarity for each in others))
        if ours and not flags[-1]:
            kept.insert(row, sketch)
    return table.select([]).append_column(_FLAG, [flags])


def _shingles(text: str | None) -> set[str]:
    words = _WORD.findall((text or "").casefold())
    starts = range(max(len(words) - _WORDS_A_SHINGLE + 1, 1) if words else 0)
    return {" ".join(words[start : start + _WORDS_A_SHINGLE]) for start in starts}


def _bands(similarity: float) -> tuple[int, int]:
    """How many bands, of how many hashes: the widest that hardly ever miss a pair."""
    choices = ((_HASHES // width, width) for width in range(_HASHES // 2, 0, -1))
    return next((n, w) for n, w in choices if (1 - similarity**w) ** n <= _CHANCE_OF_A_MISS)


def drop_near_duplicates(rows: Rows, column: str = "text", *, similarity: float = 0.8) -> Rows:
    """Keep the first of texts that share this much of their runs of three words (Jaccard)."""
    if not isinstance(similarity, int | float) or not _LEAST_SIMILARITY <= similarity <= 1:
        raise FlowError(
            f"similarity= is a share from {_LEAST_SIMILARITY} to 1, not {similarity!r}."
        )
    flagged = rows.apply(
        near_duplicates.bind(similarity=similarity), reads=[column], writes={_FLAG: bool}
    )
    return flagged.filter(f"NOT {_FLAG}").hint(name="drop_near_duplicates").drop(_FLAG)
