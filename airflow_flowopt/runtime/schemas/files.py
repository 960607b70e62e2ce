"""Files as their snapshot has them: by its names and types, where their values allow."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import duckdb

from airflow_flowopt.engines.duckdb.quoting import identifier
from airflow_flowopt.engines.duckdb.reading import Scan, scan
from airflow_flowopt.engines.duckdb.reading.scanning import NoColumns
from airflow_flowopt.engines.duckdb.session import Session
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.files import ReadOptions
from airflow_flowopt.runtime.schemas.declared_types import following
from airflow_flowopt.runtime.schemas.snapshots import (
    NO_VALUES,
    Field,
    Found,
    Parts,
    Snapshot,
    matched,
    schema_of,
)

if TYPE_CHECKING:
    from duckdb.sqltypes import DuckDBPyType

Scanner = Callable[[ReadOptions], Scan]
_TEXT = "VARCHAR"
# Within one of these, text that reads as one type may be a value of another.
_KINDS = (
    r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*",
    r"DATE|TIMESTAMP(_\w+)?",
    r"STRUCT\(.*|MAP\(.*|.*\]",
)


class Files:
    """One scan of a source's files."""

    def __init__(
        self, session: Session, scanner: Scanner, options: ReadOptions, snapshot: Snapshot | None
    ) -> None:
        self._session, self.is_pinned = session, False
        if snapshot and snapshot.has_decimal_commas:
            options = replace(options, had_decimal_commas=True)
        self._plain = partial(scanner, options)
        if snapshot:
            scanner = partial(following, snapshot, scanner)
        self._scanner, self._options, self._pins = scanner, options, list[str]()
        self.scan = self._scanned(snapshot)
        self.found = self._found(self.scan)

    def unpinned(self) -> Found:
        """As it would be with no snapshot."""
        return self._found(self._plain())

    def as_seen(self, columns: Sequence[tuple[Field, Field | None]]) -> Scan:
        scanned = self.scan
        if mistaken := self._mistaken(scanned, columns):  # As a rule has just renamed it.
            scanned = self._with_texts([*self._pins, *mistaken])
        values = ", ".join(
            (_cast(there, seen.type) if there else f"NULL::{seen.type}")
            + f" AS {identifier(seen.name)}"
            for seen, there in columns
        )
        sql = f"SELECT {values} FROM ({scanned.sql})"
        return replace(scanned, sql=sql, schema=schema_of(tuple(seen for seen, _ in columns)))

    def _scanned(self, snapshot: Snapshot | None) -> Scan:
        # One empty part of a join does not make the whole empty.
        known = snapshot.columns if snapshot and not snapshot.parts.keys else ()
        try:
            found = self._scanner(self._options)
        except FlowError as error:
            if known and isinstance(error, NoColumns):
                return self._without_rows(known)
            # Text may happen to look like dates or numbers of doubtful meaning.
            texts = [c for c in snapshot.columns if c.type == _TEXT] if snapshot else []
            with suppress(FlowError):
                if texts and (found := self._with_texts([c.name for c in texts])).rows:
                    return found
            raise
        if known and found.is_blank:
            return self._without_rows(known)
        mistaken = self._mistaken(found, matched(snapshot, self._found(found)) if snapshot else ())
        return self._with_texts(mistaken) if mistaken else found

    def _without_rows(self, columns: tuple[Field, ...]) -> Scan:
        self.is_pinned = True
        values = ", ".join(
            f"NULL::{column.type} AS {identifier(column.name)}" for column in columns
        )
        return Scan(f"SELECT {values} WHERE false", schema_of(columns), 0, cheap=False)

    def _mistaken(self, scanned: Scan, pairs: Sequence[tuple[Field, Field | None]]) -> list[str]:
        return [
            there.name
            for known, there in pairs
            if there and known.type == _TEXT and _may_be_text(scanned, there)
        ]

    def _with_texts(self, names: Sequence[str]) -> Scan:
        """Text that looked like something else is read again: a cast would not restore it."""
        self.is_pinned, self._pins, options = True, list(names), self._options
        declared = {name.lower() for name, _ in options.types}
        pins = ((name, _TEXT) for name in names if name.lower() not in declared)
        return self._scanner(replace(options, types=(*options.types, *pins)))

    def _found(self, scanned: Scan) -> Found:
        return Found(
            tuple(Field(column.name, column.type) for column in scanned.schema),
            is_text=not scanned.cheap,
            misfit=cache(partial(self._misfit, scanned)),
            completed=self._completed,
            has_decimal_commas=scanned.has_decimal_commas,
        )

    def _completed(self, known: str, there: str) -> str:
        parse = self._session.connection.sqltype
        return str(parse(_completed(parse(known), parse(there))))

    def _misfit(self, scanned: Scan, column: Field, type_: str) -> str | None:
        if column.type in (type_, NO_VALUES) or not scanned.rows:
            return None
        if type_ == _TEXT and _may_be_text(scanned, column):
            return None
        value = identifier(column.name)
        there_and_back = f"TRY_CAST(TRY({_cast(column, type_)}) AS {column.type})"
        select = f"SELECT CAST({value} AS VARCHAR) FROM ({scanned.sql}) WHERE"
        if column.type == _TEXT and not scanned.cheap:  # As among numbers, blank text is no value.
            select += f" trim({value}) <> '' AND"
        conditions = [f"{there_and_back} IS DISTINCT FROM {value}"]
        # A value of text that has read as another kind of thing was not written as this type.
        if not scanned.cheap and _kind(column.type) != _kind(type_):
            conditions.append(f"{value} IS NOT NULL")
        try:
            for condition in conditions:
                if rows := self._session.rows(f"{select} {condition} LIMIT 1"):
                    return str(rows[0][0])
        except duckdb.Error:  # There is no such cast.
            return ""
        return None


def scanner_of(session: Session, local: Sequence[str], parts: Parts) -> Scanner:
    def scanned(files: Sequence[str], options: ReadOptions) -> Scan:
        return scan(session.connection, files, options, session.scratch)

    def part(file: str, options: ReadOptions) -> Scan:
        plain = scanned([file], replace(options, types=()))
        names = {column.name.lower() for column in plain.schema}
        types = tuple(pair for pair in options.types if pair[0].lower() in names)
        return scanned([file], replace(options, types=types)) if types else plain

    def joined(options: ReadOptions) -> Scan:
        first, second = (part(file, options) for file in local)
        keys = ", ".join(map(identifier, parts.keys))
        own = {column.name.lower() for column in first.schema}
        more = tuple(column for column in second.schema if column.name.lower() not in own)
        values = [f"a.{identifier(column.name)}" for column in first.schema]
        values += (f"b.{identifier(column.name)}" for column in more)
        sql = (
            f'SELECT {", ".join(values)} FROM (SELECT *, row_number() OVER () AS "#" FROM '
            f'({first.sql})) AS a LEFT JOIN ({second.sql}) AS b USING ({keys}) ORDER BY "#"'
        )
        try:
            count = session.count(sql)
        except duckdb.Error:
            count = None
        if count != first.rows:
            raise repeats_rows(parts)
        return replace(first, sql=sql, schema=first.schema + more)

    return joined if parts.keys and len(local) == 2 else partial(scanned, local)


def repeats_rows(parts: Parts) -> FlowError:
    return FlowError(
        f"Since it was split, it is read by a join, but ({', '.join(parts.keys)}) is no key of "
        f"'{parts.names[1]}'. Write the join into the flow."
    )


def _may_be_text(scanned: Scan, column: Field) -> bool:
    """Whether it has another type only by the look of its values."""
    is_typed = column.type not in (_TEXT, NO_VALUES) and not re.fullmatch(_KINDS[-1], column.type)
    return is_typed and not scanned.cheap


def _completed(known: DuckDBPyType, there: DuckDBPyType) -> str:
    if str(known) == NO_VALUES:
        return str(there)
    if known.id != there.id or known.id not in ("list", "struct"):
        return str(known)
    theirs: dict[str, Any] = dict(there.children)
    ours: dict[str, Any] = dict(known.children)
    parts = {name: _completed(own, theirs.get(name, own)) for name, own in ours.items()}
    if known.id == "list":
        return f"{parts['child']}[]"
    return f"STRUCT({', '.join(f'{identifier(name)} {part}' for name, part in parts.items())})"


def _cast(column: Field, type_: str) -> str:
    value = identifier(column.name)
    if column.type == "DOUBLE" and type_.startswith("DECIMAL"):  # By its digits, not its bits.
        value = f"CAST({value} AS VARCHAR)"
    if column.type == _TEXT and type_ != _TEXT:
        value = f"CASE WHEN trim({value}) <> '' THEN {value} END"
    return value if column.type == type_ else f"CAST({value} AS {type_})"


def _kind(type_: str) -> str:
    return next((kind for kind in reversed(_KINDS) if re.fullmatch(kind, type_)), type_)
