"""Tells whether any input of a function comes twice, without holding the inputs in memory."""

from collections.abc import Sequence

from airflow_flowopt.engines.duckdb.session import Session

# DuckDB's hash is quick but weak: a million texts of one pattern have a few equal hashes.
_MOST_SUSPECTS = 2000
_MOST_SUSPECTED_SHARE = 0.01


def are_distinct(session: Session, arguments: Sequence[str], rows: str, count: int) -> bool:
    """`rows` is a query, which gives `count` of them. In doubt, they are not."""
    listed = ", ".join(arguments)
    suspects = session.rows(
        f"SELECT hash({listed}), count(*) FROM ({rows}) GROUP BY 1 HAVING count(*) > 1 "
        f"LIMIT {_MOST_SUSPECTS}"
    )
    suspected = sum(times for _, times in suspects)
    if not suspects or suspected > min(_MOST_SUSPECTS, count * _MOST_SUSPECTED_SHARE):
        return not suspects
    hashes = ", ".join(str(value) for value, _ in suspects)
    exact = f"SELECT DISTINCT {listed} FROM ({rows}) WHERE hash({listed}) IN ({hashes})"
    return session.count(exact) == suspected
