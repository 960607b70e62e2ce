"""What an author may say about a function, and which of it goes together."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, TypedDict, get_args

from airflow_flowopt.model.errors import FlowError, suggest
from airflow_flowopt.model.function import Effect, OnError

_DEFAULT_CONCURRENCY = 8
_EXTERNAL_ONLY = ("price", "max_calls", "concurrency", "rate_limit", "share_calls")
_ROWS_ONLY = ("on_error", "max_rejects", "batch_size", *_EXTERNAL_ONLY[1:])
_LEAST_COUNTS = {"retries": 0, "max_rejects": 0, "max_calls": 0, "concurrency": 1, "batch_size": 1}


class Options(TypedDict, total=False):
    """The keywords of `udf`."""

    pure: bool
    external: bool
    name: str | None
    returns: object
    cost: float | None
    selectivity: float | None
    after: str | Sequence[str]
    retries: int
    timeout: float | timedelta | None
    on_error: OnError
    max_rejects: int | None
    price: float
    max_calls: int | None
    concurrency: int | None
    rate_limit: float | None
    share_calls: bool
    batch_size: int | None
    python: str | os.PathLike[str] | None


@dataclass(frozen=True)
class Traits:
    pure: bool = False
    external: bool = False
    name: str | None = None
    returns: object = None
    cost: float | None = None
    selectivity: float | None = None
    after: tuple[str, ...] = ()
    retries: int = 0
    timeout: float | None = None
    on_error: OnError = "fail"
    max_rejects: int | None = None
    price: float = 0.0
    max_calls: int | None = None
    concurrency: int | None = None
    rate_limit: float | None = None
    share_calls: bool = False
    batch_size: int | None = None
    python: str | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Traits":
        known = [field.name for field in fields(cls)]
        for option in options:
            if option not in known:
                raise FlowError(f"udf() has no option '{option}'.{suggest(option, known)}")
        given = {name: value for name, value in options.items() if value is not None}
        traits = cls(**{name: _checked(name, value) for name, value in given.items()})
        traits._check_combination()
        return traits

    @property
    def effect(self) -> Effect:
        return "pure" if self.pure else "external" if self.external else "unknown"

    @property
    def calls_at_once(self) -> int:
        return self.concurrency or (_DEFAULT_CONCURRENCY if self.external else 1)

    def for_rows_only(self) -> list[str]:
        """The options that are set and that mean nothing for a whole table."""
        return self._set_among(_ROWS_ONLY)

    def _set_among(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if getattr(self, name) != getattr(Traits, name)]

    def _check_combination(self) -> None:
        if self.pure and self.external:
            raise FlowError(
                "udf() takes pure=True or external=True, not both. A function that asks a "
                "service or a model is external."
            )
        if not self.external and (misplaced := self._set_among(_EXTERNAL_ONLY)):
            raise FlowError(f"udf({misplaced[0]}=...) needs external=True.")
        if self.max_rejects is not None and self.on_error == "fail":
            raise FlowError('udf(max_rejects=...) needs on_error="reject" or on_error="null".')


def _checked(name: str, value: Any) -> Any:
    def require(condition: object, expected: str) -> None:
        if not condition:
            raise FlowError(f"udf({name}=...) must be {expected}, not {value!r}.")

    if name == "timeout" and isinstance(value, timedelta):
        value = value.total_seconds()
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    is_number = is_number and math.isfinite(value)
    match name:
        case "pure" | "external" | "share_calls":
            require(isinstance(value, bool), "True or False")
        case "name":
            require(isinstance(value, str) and value.strip(), "a name")
        case "cost" | "price":
            require(is_number and value >= 0, "a number, 0 or more")
            return float(value)
        case "timeout" | "rate_limit":
            require(is_number and value > 0, "a number above 0")
            return float(value)
        case "selectivity":
            require(is_number and 0 <= value <= 1, "the share of rows that pass, from 0 to 1")
            return float(value)
        case "after":
            names = [value] if isinstance(value, str) else value
            is_list = isinstance(names, list | tuple)
            require(is_list and all(isinstance(n, str) for n in names), "a list of step names")
            return tuple(names)
        case "on_error":
            require(value in get_args(OnError), '"fail", "null" or "reject"')
        case "python":
            require(isinstance(value, str | os.PathLike) and value, "the path of an interpreter")
            return os.fspath(value)
        case _ if name in _LEAST_COUNTS:
            least = _LEAST_COUNTS[name]
            require(type(value) is int and value >= least, f"a whole number, {least} or more")
    return value
