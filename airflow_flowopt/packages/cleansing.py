"""Normalizers of text, and the removal of near-duplicates."""

from __future__ import annotations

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


@udf(pure=True, cost=3e-5)
def near_duplicates(table: pa.Table, similarity: float) -> pa.Table:
    """Flags each text that is like an earlier one which has no flag itself."""
    import pyarrow as pa

    similar = library("airflow_flowopt.packages.similar_texts", "cleansing")
    texts = (text for batch in table.to_batches(256) for text in batch.column(0).to_pylist())
    flags = similar.like_earlier(similar.shingles(texts), similarity)
    # `pa.array` would import pandas.
    bits = pa.py_buffer(library("numpy", "cleansing").packbits(flags, bitorder="little"))
    column = pa.Array.from_buffers(pa.bool_(), len(flags), [None, bits])
    return pa.Table.from_arrays([column], [_FLAG])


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
