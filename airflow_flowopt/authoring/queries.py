"""`flow.sql`: a query's text, and what it names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.operations import Query
from airflow_flowopt.model.sql import without_final_semicolon

if TYPE_CHECKING:
    from airflow_flowopt.authoring.flow import Flow


def query_operation(
    flow: Flow, query: str | os.PathLike[str], named: Mapping[str, object]
) -> Query:
    tables = tuple(name for name, given in named.items() if not callable(given))
    return Query(without_final_semicolon(_text(flow, query)), tables)


def _text(flow: Flow, query: str | os.PathLike[str]) -> str:
    if isinstance(query, str) and not (query.endswith(".sql") and len(query.split()) == 1):
        return query
    try:
        # A query is code, so it lies beside the flow's file, wherever the data is.
        return Path(os.path.dirname(flow.file), query).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FlowError(f"Cannot read the query '{query}': {error}") from None
