"""The values on which engines are known to part ways, as DuckDB reads them from text."""

from collections.abc import Iterator, Sequence
from itertools import product

TYPES = {
    "integer": ("INTEGER", "BIGINT", "SMALLINT"),
    "decimal": ("DECIMAL(18,4)", "DECIMAL(4,1)", "DECIMAL(38,10)"),
    "text": ("VARCHAR",),
    "list": ("VARCHAR[]",),
    "timestamptz": ("TIMESTAMP WITH TIME ZONE",),
}
"""Any other family has the one type of its name."""

_WHOLE = "0 1 -1 2 7 -7"
_DAYS = "2024-02-29 2023-01-31 2021-01-03 1969-12-31 2018-12-31"
_FAR_DAYS = "0001-01-01 1582-10-10 9999-12-31 infinity -infinity"
_STAMPS = "2024-02-29T23:59:59.999999 2021-01-03 1969-12-31T23:59:58.5 2023-03-26T02:30:00.1"
_FRACTIONS = "0 1 -1 0.5 -0.5 1.5 2.5 -2.5"
# Each with the values that an engine must answer for, and those that it may leave to DuckDB.
_SPACED = {
    "VARCHAR[]": ("[] [a] [NULL,b]", ""),
    "BOOLEAN": ("true false", ""),
    "TINYINT": (_WHOLE, "127 -128"),
    "SMALLINT": (_WHOLE, "32767 -32768"),
    "INTEGER": (_WHOLE, "2147483647 -2147483648"),
    "BIGINT": (_WHOLE, f"9007199254740993 {2**63 - 1} {-(2**63)}"),
    "HUGEINT": (_WHOLE, f"9007199254740993 {2**64 + 1} {10**38 - 1} {1 - 10**38}"),
    "DECIMAL(4,1)": (_FRACTIONS, "999.9 -999.9"),
    "DECIMAL(18,4)": (f"{_FRACTIONS} 1.005 -0.05", "99999999999999.9999 -2147483648.5"),
    "DECIMAL(38,10)": (f"{_FRACTIONS} 0.0000000001", f"12345678901234567.89 {'9' * 28}.99995"),
    "FLOAT": (f"{_FRACTIONS} 0.1 nan", "-0.0 inf -inf 3e38 1e-45 16777217"),
    "DOUBLE": (
        f"{_FRACTIONS} 0.1 1.005 nan",
        "-0.0 inf -inf 0.49999999999999994 2147483647.5 4503599627370497 1e19 1.7e308 5e-324",
    ),
    "DATE": (_DAYS, _FAR_DAYS),
    "TIME": ("00:00:00 12:30:59.999999 23:59:59.5", "24:00:00"),
    "TIMESTAMP": (_STAMPS, _FAR_DAYS),
    "TIMESTAMP WITH TIME ZONE": (_STAMPS, _FAR_DAYS),
    "UUID": (" ".join(f"{digit * 8}-0000-4000-8000-{digit * 12}" for digit in "078f"), ""),
}
_TEXTS = ("", "a", "B", "ab", "A b ", " a", "a\\", "a%", "_", "%", "007", 'a"b', "'", "é", "a\nb")
_ODD_TEXTS = (
    "ß",
    "İıſµÿ",
    "\u212a",
    "Σς",
    "e\u0301",
    "\u00a0\ta\u3000",
    "😀",
    "\uffee",
    "12\n",
    "٣",
)
_NUMERALS = "1.5 2.5 -1.25 1e2 +7 0x10 0o7 1_0 1. .5 nan inf 1e999 32768 9007199254740993 n/a"
_SPELLINGS = {
    **dict.fromkeys(("integer", "hugeint", "decimal", "double", "float"), ("12 -7 007", _NUMERALS)),
    "boolean": ("true false", "1 0 t yes on TRUE 2"),
    "date": ("2024-02-29", "2023-02-29 0000-01-01 2024-2-9 20240229 today 01/02/2024 infinity"),
    "timestamp": (
        "2024-02-29 2024-02-29T23:59:59.5",
        "2024-02-29T24:00:00 2024-02-29T23:59:60 2024-02-29T01:02:03.1234567 "
        "2024-02-29T01:02:03+02 2023-02-29 now",
    ),
    "uuid": ("0000000A-0000-4000-8000-00000000000f", "0000000a00004000800000000000000f {} x"),
}

Values = tuple[Sequence[str | None], Sequence[str | None]]


def types_of(family: str) -> tuple[str, ...]:
    return TYPES.get(family, (family.upper(),))


def values_of(kind: str, spelling: str = "") -> Values:
    """`spelling` is the family that text is to be read as."""
    if kind == "VARCHAR" and spelling not in _SPELLINGS:
        return (*_TEXTS, None), _ODD_TEXTS
    usual, odd = _SPELLINGS[spelling] if kind == "VARCHAR" else _SPACED[kind]
    return (*usual.split(), None), (*odd.split(), *([" 7", ""] if kind == "VARCHAR" else []))


def combinations(columns: Sequence[Values]) -> Iterator[tuple[bool, tuple[str | None, ...]]]:
    """Every pair of values for the first two columns, and whether all in the row are usual."""
    every = [[*usual, *odd] for usual, odd in columns]
    for number, pair in enumerate(product(*every[:2])):
        row = (*pair, *(values[number * 7 // 3 % len(values)] for values in every[2:]))
        yield all(value in usual for value, (usual, _) in zip(row, columns, strict=True)), row
