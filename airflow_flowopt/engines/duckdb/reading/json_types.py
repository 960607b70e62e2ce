"""The SQL type that holds a set of JSON values exactly."""

from __future__ import annotations

from dataclasses import dataclass, field
from decimal import Decimal

from airflow_flowopt.engines.duckdb.quoting import MAX_DECIMAL_DIGITS, identifier
from airflow_flowopt.engines.duckdb.reading.table import NO_VALUES

_MAX_STRUCT_FIELDS = 200
"""An object with more keys than this uses them as data."""
_SCALAR_TYPES = {bool: "BOOLEAN", str: "VARCHAR"}


class Inexact(Exception):
    """No type would keep all the digits of these numbers."""


@dataclass
class Shape:
    """What has been seen at one place in the documents. Fractions must come as `Decimal`."""

    kinds: set[type] = field(default_factory=set)
    keys: dict[str, Shape] = field(default_factory=dict)
    items: Shape | None = None
    largest: int | Decimal = 0
    scale: int = 0
    exceeds_double: bool = False

    def add(self, value: object) -> None:
        if value is not None:
            self.kinds.add(type(value))
        match value:
            case dict():
                for key, item in value.items():
                    if key not in self.keys:
                        self.keys[key] = Shape()
                    self.keys[key].add(item)
            case list():
                self.items = self.items or Shape()
                for item in value:
                    self.items.add(item)
            case bool():
                pass
            case int():
                self.largest = max(self.largest, ~value if value < 0 else value)
                self.exceeds_double |= abs(value) > 2**53
            case Decimal():
                self.largest = max(self.largest, value.copy_abs())
                self.scale = max(self.scale, -int(value.as_tuple().exponent))
                self.exceeds_double = self.exceeds_double or not _survives_as_double(value)

    def type(self) -> str:
        if not self.kinds:
            return NO_VALUES
        if self.kinds <= {int, float, Decimal}:
            return self._number_type()
        if self.kinds == {list} and self.items:
            return f"{self.items.type()}[]"
        if self.kinds == {dict} and self._has_field_names():
            fields = (f"{identifier(key)} {shape.type()}" for key, shape in self.keys.items())
            return f"STRUCT({', '.join(fields)})"
        if len(self.kinds) == 1 and (scalar := _SCALAR_TYPES.get(next(iter(self.kinds)))):
            return scalar
        if self._has_long_fraction():  # DuckDB rewrites the numbers in a JSON value as doubles.
            raise Inexact
        return "JSON"

    def _number_type(self) -> str:
        if self.kinds == {int} and self.largest < 2**127:
            return "BIGINT" if self.largest < 2**63 else "HUGEINT"
        if not self.exceeds_double:
            return "DOUBLE"
        if self.kinds == {int}:
            return "VARCHAR"
        if float in self.kinds or len(str(int(self.largest))) + self.scale > MAX_DECIMAL_DIGITS:
            raise Inexact
        return f"DECIMAL({MAX_DECIMAL_DIGITS},{self.scale})"

    def _has_field_names(self) -> bool:
        distinct = len({key.lower() for key in self.keys if key})
        return 0 < distinct == len(self.keys) <= _MAX_STRUCT_FIELDS

    def _has_long_fraction(self) -> bool:
        inner = [*self.keys.values(), *([self.items] if self.items else [])]
        here = self.exceeds_double and Decimal in self.kinds
        return here or any(shape._has_long_fraction() for shape in inner)


def _survives_as_double(number: Decimal) -> bool:
    double = float(number)
    in_17_digits = abs(double) < 1e15 and number == Decimal(f"{double:.17g}")
    return in_17_digits or number == Decimal(repr(double))
