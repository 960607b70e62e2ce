"""The ways in which text can stand for numbers, dates and other values."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from airflow_flowopt.engines.duckdb.quoting import literal
from airflow_flowopt.engines.duckdb.reading import plain_forms
from airflow_flowopt.model.files import ReadOptions

Sql = Callable[[str], str]
"""Builds an expression round the expression for a text."""


@dataclass(frozen=True, eq=False)
class Spelling:
    type: str
    pattern: str
    """What the text looks like. Python and DuckDB must read it alike."""
    prepare: Sql = str
    """Makes the text fit for a cast."""
    exact: Sql | None = None
    """Whether the cast loses nothing, where the pattern cannot tell."""
    padded: bool = True
    """Whether spaces round the text are ignored, so that blank text reads as NULL."""
    convention: str = ""
    """The option that would choose this spelling over another of the same text."""
    needs_option: bool = False
    """Whether it is too doubtful to be chosen without that option."""
    printed: range | None = None
    """Lengths at which any text that DuckDB would print for the type surely fits."""
    plain: str | None = None
    """A pattern for text that surely fits, and that DuckDB's CSV reader gives the same value."""

    def admits(self, text: str) -> bool:
        if self.convention.startswith("date_format") and not _THREE_PARTS.search(text):
            return False  # Spares most files the compiling of forty patterns.
        return self._compiled.fullmatch(text) is not None

    def value(self, text: str) -> str:
        # TRY_CAST would turn just the bad elements of a nested value into NULL.
        if self.type.endswith("]") or self.type.startswith(("STRUCT", "MAP", "TUPLE")):
            return f"TRY(CAST({self.prepare(text)} AS {self.type}))"
        return f"TRY_CAST({self.prepare(text)} AS {self.type})"

    def fits(self, text: str, seen: Sequence[str] = ()) -> str:
        """A condition that is never NULL. The texts `seen` so far affect only its speed."""
        value, shortcut = self.value(text), ""
        # To print a value again is cheaper than to match a pattern, but wasted if it then differs.
        if self.printed and not any(map(_NOT_PRINTED.search, seen)):
            shortcut = (
                f"WHEN CASE WHEN strlen({text}) BETWEEN {self.printed[0]} AND {self.printed[-1]} "
                f"THEN CAST({value} AS VARCHAR) = {text} END THEN true "
            )
        return (
            f"CASE {shortcut}WHEN {text} IS NULL THEN true "
            f"WHEN NOT regexp_full_match({text}, {literal(self._whole_text)}) THEN false "
            f"WHEN {value} IS NULL THEN trim({text}) = '' "
            f"ELSE coalesce({self.exact(text) if self.exact else 'true'}, false) END"
        )

    @property
    def _whole_text(self) -> str:
        return f" *(?:{self.pattern})? *" if self.padded else self.pattern

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self._whole_text, re.ASCII)


BLANK = Spelling("VARCHAR", "")
LONG_DECIMAL = "DECIMAL"
"""Stands for a decimal whose scale must be measured."""
POINT, COMMA = "decimal='.'", "decimal=','"

_ISO_DATE = r"\d{4}-\d\d-\d\d"
_INFINITY = "-?infinity"
_FIXED_SPACES = "\u00a0\u202f"
"""Programs put these between thousands, and people type plain ones into phone numbers."""
_OFFSET = r"(?:Z| UTC|[+-]\d\d(?::?\d\d)?)"
_NOT_FINITE = "nan|NaN|-?inf|-?Infinity"
_CLOCKS = (" %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p")
_MONTH_NAME = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DIRECTIVES = {
    "%Y": r"\d{4}",
    "%y": r"\d\d",
    "%m": r"(?:0?\d|1[0-2])",
    "%d": r"(?:[0-2]?\d|3[01])",
    "%b": _MONTH_NAME,
    "%B": f"{_MONTH_NAME}[A-Za-z]*",
}
_THREE_PARTS = re.compile(r"\w[-/. ]\w+,?[-/. ]\d|^ *$")
"""Every local layout of a date has them, and blank text fits any."""
_NOT_PRINTED = re.compile("^ |[TF]")
_INTEGER_TYPE = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)|BIGNUM")


@cache
def of_cells(options: ReadOptions, delimiter: str) -> tuple[Spelling, ...]:
    """What a cell of a CSV file may be."""
    return (
        BLANK,
        *_given_times(options),
        Spelling(
            "BOOLEAN", "(?i:true|false)", _trimmed, printed=range(4, 6), plain=plain_forms.BOOLEAN
        ),
        *(
            spelling
            for notation in _notations(options, delimiter)
            for spelling in notation.inferred()
        ),
        *_iso_times(),
        Spelling("TIME", r"\d\d:\d\d:\d\d(?:\.\d{1,6})?", plain=plain_forms.TIME),
        *_local_times(options),
    )


def of_json_strings(options: ReadOptions) -> tuple[Spelling, ...]:
    """JSON has numbers of its own, but no dates."""
    return _unpadded(*_given_times(options), *_iso_times())


def of_text_cells(options: ReadOptions) -> tuple[Spelling, ...]:
    """A workbook has numbers and dates of its own, so its text is text unless a format is given."""
    return tuple(_given_times(options))


def of_folder_names() -> tuple[Spelling, ...]:
    return (BLANK, *_unpadded(next(_Notation(".").inferred()), next(_iso_times())))


def of_declared(type_: str, options: ReadOptions, delimiter: str | None) -> tuple[Spelling, ...]:
    """How text may spell a type that the author has asked for."""
    if type_ in ("FLOAT", "DOUBLE") or _INTEGER_TYPE.fullmatch(type_) or _scale(type_) is not None:
        return tuple(notation.declared(type_) for notation in _notations(options, delimiter))
    if re.fullmatch(r"DATE|TIMESTAMP[A-Z_ ]*", type_):
        any_iso = Spelling("TIMESTAMPTZ", f"{_iso_timestamp(6)}{_OFFSET}?")
        times = (*_given_times(options), *_iso_times(), any_iso, *_local_times(options))
        return tuple(_retyped(spelling, type_) for spelling in times)
    return (Spelling(type_, "(?s:.*)", _trimmed if type_ == "BOOLEAN" else str),)


def survives_as_double(number: str) -> str:
    """Whether a double keeps every digit of a number's text."""
    double = f"TRY_CAST({number} AS DOUBLE)"

    def digits(text: str) -> str:
        return f"trim(regexp_replace({text}, 'e.*|[^0-9]', '', 'g'), '0')"

    # Programs print a double in its shortest form, or in 17 digits, or with an exponent.
    return (
        f"CASE WHEN strlen({number}) <= 15 THEN true "
        f"WHEN CAST({double} AS VARCHAR) = {number} THEN true "
        f"WHEN contains(lower({number}), 'e') THEN true "
        f"WHEN {digits(number)} = {digits(f'CAST({double} AS VARCHAR)')} THEN true "
        f"ELSE abs({double}) < 1e15 AND printf('%.17g', {double}) = trim({number}) END"
    )


@dataclass(frozen=True)
class _Notation:
    """A way to write numbers."""

    decimal: str
    thousands: str = ""
    convention: str = ""
    needs_option: bool = False

    def inferred(self) -> Iterator[Spelling]:
        # `007`, `+4930123` and `12E3` are codes, not numbers.
        whole, point = self._whole(r"0|[1-9]\d*"), re.escape(self.decimal)
        fixed = rf"-?{whole}|[+-]?{whole}?{point}\d+"
        scientific = rf"[+-]?\d{point}\d+[eE][+-]?\d+|-?\d[eE][+-]\d+"
        integer = self._spelling("BIGINT", f"-?{whole}")
        if not self.thousands:  # With no marks in them, integers read alike everywhere.
            integer = replace(integer, convention="", printed=range(1, 41))
        yield replace(integer, plain=plain_forms.integer())
        yield replace(integer, type="HUGEINT")
        double = self._spelling("DOUBLE", f"{fixed}|{scientific}|{_NOT_FINITE}")
        if self.decimal == "." and not self.thousands:
            double = replace(double, printed=range(16, 26), plain=plain_forms.double())
        yield replace(double, exact=lambda text: survives_as_double(self._unmarked(text)))
        yield self._spelling(LONG_DECIMAL, fixed)

    def declared(self, type_: str) -> Spelling:
        whole, point = self._whole(r"\d+"), re.escape(self.decimal)
        if type_ in ("FLOAT", "DOUBLE"):
            number = rf"{whole}?(?:{point}\d*)?(?:[eE][+-]?\d+)?|(?i:nan|inf|infinity)"
        else:  # A cast would round away further digits.
            number = rf"{whole}?(?:{point}\d{{0,{_scale(type_) or 0}}}0*)?"
        plain = plain_forms.declared_number(type_) if self.decimal == "." else None
        return replace(self._spelling(type_, f"[+-]?(?:{number})"), plain=plain)

    def _spelling(self, type_: str, pattern: str) -> Spelling:
        return Spelling(
            type_,
            pattern,
            self._unmarked,
            convention=self.convention,
            needs_option=self.needs_option,
        )

    def _whole(self, digits: str) -> str:
        grouped = rf"|[1-9]\d{{0,2}}(?:[{self._group_marks}]\d{{3}})+" if self.thousands else ""
        return f"(?:{digits}{grouped})"

    @property
    def _group_marks(self) -> str:
        alike = {" ": f" {_FIXED_SPACES}", "'": "'\u2019"}
        return alike.get(self.thousands, self.thousands)

    def _unmarked(self, text: str) -> str:
        for mark in self._group_marks:
            text = f"replace({text}, {literal(mark)}, '')"
        return f"replace({text}, ',', '.')" if self.decimal == "," else text


def _notations(options: ReadOptions, delimiter: str | None) -> list[_Notation]:
    if options.decimal == "," or options.thousands == ".":
        return [_Notation(",", mark) for mark in _marks(options, ".")]
    # Between commas, "1,2" is as likely a list as a number.
    doubtful = delimiter not in (";", "\t", "|")
    if options.decimal or options.thousands == ",":
        return [_Notation("."), *(_Notation(".", mark) for mark in _marks(options, ","))]
    return [
        _Notation(".", "", POINT),
        *(_Notation(".", mark, POINT) for mark in _marks(options, ",")),
        *(_Notation(",", mark, COMMA, needs_option=doubtful) for mark in _marks(options, ".")),
    ]


def _marks(options: ReadOptions, usual: str) -> list[str]:
    """What may stand between thousands."""
    return [options.thousands] if options.thousands else [usual, _FIXED_SPACES]


def _unpadded(*spellings: Spelling) -> tuple[Spelling, ...]:
    return tuple(replace(spelling, padded=False) for spelling in spellings)


def _scale(type_: str) -> int | None:
    decimal = re.fullmatch(r"DECIMAL\(\d+,(\d+)\)", type_)
    return int(decimal[1]) if decimal else None


def _trimmed(text: str) -> str:
    return f"trim({text})"


def _iso_timestamp(places: int) -> str:
    return rf"{_ISO_DATE}(?:[ T]\d\d?:\d\d(?::\d\d(?:\.\d{{1,{places}}}0*)?)?)?"


def _iso_times() -> Iterator[Spelling]:
    yield Spelling(
        "DATE", f"{_ISO_DATE}|{_INFINITY}", printed=range(10, 11), plain=plain_forms.DATE
    )
    yield Spelling(
        "TIMESTAMP",
        f"{_iso_timestamp(6)}|{_INFINITY}",
        printed=range(19, 20),
        plain=plain_forms.TIMESTAMP,
    )
    yield Spelling("TIMESTAMP_NS", _iso_timestamp(9))
    yield Spelling(
        "TIMESTAMP WITH TIME ZONE",
        f"{_iso_timestamp(6)}{_OFFSET}|{_INFINITY}",
        plain=plain_forms.TIMESTAMP_WITH_OFFSET,
    )


def _given_times(options: ReadOptions) -> Iterator[Spelling]:
    if options.date_format:
        yield from _dates(options.date_format)
    if layout := options.timestamp_format:
        type_ = "TIMESTAMP WITH TIME ZONE" if "%z" in layout.lower() else "TIMESTAMP"
        yield Spelling(type_, _pattern_of(layout), _parser([layout]))


def _local_times(options: ReadOptions) -> Iterator[Spelling]:
    layouts = [
        *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
        *("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d"),
        *("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
        *("%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y", "%d.%m.%y"),
    ]
    for layout in layouts:
        # Two digits give no century. And dates that defy the author's format are a mistake.
        doubtful = "%y" in layout or options.date_format is not None
        for spelling in _dates(layout):
            if layout == "%d.%m.%y":  # 1.2.10 is a version.
                spelling = replace(spelling, pattern=r"[0-3]\d\.[01]\d\.\d\d(?: .*)?")
            yield replace(spelling, convention=f"date_format='{layout}'", needs_option=doubtful)


def _dates(layout: str) -> Iterator[Spelling]:
    """Dates in that layout, and then the same with a time of day."""
    pattern = _pattern_of(layout)
    if not re.search("%-?[HI]", layout):
        yield Spelling("DATE", pattern, _parser([layout]))
    with_clock = [layout + clock for clock in (*_CLOCKS, "")]
    clock = r"(?: \d\d?:\d\d(?::\d\d(?:\.\d{1,6})?)?(?: [AaPp][Mm])?)?"
    yield Spelling("TIMESTAMP", pattern + clock, _parser(with_clock))


def _pattern_of(layout: str) -> str:
    return "".join(
        _DIRECTIVES.get(piece, ".+") if piece.startswith("%") else re.escape(piece)
        for piece in re.split("(%-?.)", layout)
    )


def _parser(layouts: list[str]) -> Sql:
    return lambda text: f"try_strptime(trim({text}), {literal(layouts)})"


def _retyped(spelling: Spelling, type_: str) -> Spelling:
    def exact(text: str) -> str:
        value = spelling.value(text)
        return f"CAST(TRY_CAST({value} AS {type_}) AS {spelling.type}) = {value}"

    plain = spelling.plain if spelling.type == type_ else None
    return replace(
        spelling, type=type_, prepare=spelling.value, exact=exact, printed=None, plain=plain
    )
