"""How DuckDB changes the case of letters, on which no other engine quite agrees with it."""

from collections.abc import Iterable

import duckdb


def changed_letters(function: str, codes: Iterable[int]) -> list[str]:
    """Those that `upper` or `lower` changes, and what they become, as `translate` takes them."""
    letters = "".join(map(chr, codes))
    with duckdb.connect() as connection:
        ((changed,),) = connection.execute(f"SELECT {function}(?)", [letters]).fetchall()
    pairs = [pair for pair in zip(letters, changed, strict=True) if pair[0] != pair[1]]
    return ["".join(side) for side in zip(*pairs, strict=True)]
