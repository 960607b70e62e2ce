"""Builds Arrow arrays from checked values.

They are put together from buffers, because `pa.array` imports pandas, which takes longer than
most steps do.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from types import NoneType
from typing import Any

import pyarrow as pa

from airflow_flowopt.runtime.functions.values.checks import checker
from airflow_flowopt.runtime.functions.values.types import TIMESTAMPTZ, ValueType, struct_of

# Each with its code in the `array` module.
FIXED_WIDTH = {
    "TINYINT": (pa.int8(), "b"),
    "SMALLINT": (pa.int16(), "h"),
    "INTEGER": (pa.int32(), "i"),
    "BIGINT": (pa.int64(), "q"),
    "UTINYINT": (pa.uint8(), "B"),
    "USMALLINT": (pa.uint16(), "H"),
    "UINTEGER": (pa.uint32(), "I"),
    "UBIGINT": (pa.uint64(), "Q"),
    "FLOAT": (pa.float32(), "f"),
    "DOUBLE": (pa.float64(), "d"),
    "DATE": (pa.date32(), "i"),
    "TIME": (pa.time64("us"), "q"),
    "TIMESTAMP": (pa.timestamp("us"), "q"),
    "TIMESTAMP_NS": (pa.timestamp("ns"), "q"),
    TIMESTAMPTZ: (pa.timestamp("us", "UTC"), "q"),
}
BULK_CLASSES = {"BOOLEAN": bool, "BIGINT": int, "DOUBLE": float, "VARCHAR": str}
_BINARY_DIGITS = bytes.maketrans(b"\0\1", b"01")


def carrier(type_: ValueType) -> pa.DataType:
    """The Arrow type that goes through Parquet, and a cast in DuckDB, to exactly this type."""
    match type_.name:
        case "NULL":
            return pa.null()
        case "BOOLEAN":
            return pa.bool_()
        case "BLOB":
            return pa.binary()
        case "DECIMAL":
            return pa.decimal128(type_.precision, type_.scale)
        case "LIST":
            return pa.list_(carrier(type_.children[0]))
        case "MAP":
            return pa.map_(*map(carrier, type_.children))
        case "STRUCT":
            return pa.struct([(name, carrier(member)) for name, member in type_.members.items()])
        case name if name in FIXED_WIDTH:
            return FIXED_WIDTH[name][0]
    return pa.string()


def encode(values: Sequence[Any], type_: ValueType) -> pa.Array:
    """Check and store Python values. Raises `Misfit`."""
    if (in_bulk := encode_in_bulk(values, type_)) is not None:
        return in_bulk
    return build(list(map(checker(type_), values)), type_)


def encode_in_bulk(values: Sequence[Any], type_: ValueType) -> pa.Array | None:
    """The array, if one glance at the values' classes shows that they all fit."""
    cls = BULK_CLASSES.get(type_.name)
    if cls is None or type_.choices is not None:
        return None
    if not set(map(type, values)) <= {cls, NoneType}:
        return None
    try:
        if cls is str:
            values = [None if text is None else text.encode() for text in values]
        return build(values, type_)
    except (OverflowError, UnicodeEncodeError):
        return None


def build(stored: Sequence[Any], type_: ValueType) -> pa.Array:
    """An array of values that are in the form that `checker` gives."""
    arrow_type = carrier(type_)
    present = bytes([value is not None for value in stored])
    if 1 not in present:
        return pa.nulls(len(stored), arrow_type)
    validity = _bitmap(present) if 0 in present else None

    def filled(blank: object) -> Sequence[Any]:
        return stored if validity is None else [blank if v is None else v for v in stored]

    buffers: list[Any] = []
    children = None
    match type_.name:
        case "BOOLEAN":
            buffers = [_bitmap(bytes(filled(False)))]
        case "DECIMAL":
            buffers = [b"".join(v.to_bytes(16, "little", signed=True) for v in filled(0))]
        case "STRUCT":
            columns = zip(*filled([None] * len(type_.fields)), strict=True)
            children = list(map(build, columns, type_.children))
        case "LIST" | "MAP":
            lists = filled(())
            buffers = [_offsets(lists)]
            children = [_elements(list(chain.from_iterable(lists)), type_)]
        case name if name in FIXED_WIDTH:
            buffers = [array(FIXED_WIDTH[name][1], filled(0))]
        case _:
            texts = filled(b"")
            buffers = [_offsets(texts), b"".join(texts)]
    buffers = [None if data is None else pa.py_buffer(data) for data in (validity, *buffers)]
    return pa.Array.from_buffers(arrow_type, len(stored), buffers, children=children)


def _elements(stored: list[Any], type_: ValueType) -> pa.Array:
    if type_.name == "LIST":
        return build(stored, type_.children[0])
    key, value = type_.children
    entries = build(stored, struct_of({"key": key, "value": value}))
    return entries.view(carrier(type_).field(0).type)


def _offsets(values: Iterable[Sequence[Any]]) -> "array[int]":
    return array("i", list(accumulate(map(len, values), initial=0)))


def _bitmap(flags: bytes) -> bytes:
    bits = int(flags.translate(_BINARY_DIGITS)[::-1], 2)
    return bits.to_bytes((len(flags) + 7) // 8, "little")
