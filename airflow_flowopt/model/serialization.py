"""Flows and plans as versioned JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

from airflow_flowopt.model.errors import Damaged, FlowError
from airflow_flowopt.model.files import shown

FORMAT_VERSION = 1
Model = TypeVar("Model")
# One that SQL reads, or any that holds a password.
_URL_IN_SQL = re.compile(
    r"(?:(?<=[(\[]')|(?<=(?i:from) '))\w+://[^']*|\w+://[^/'\s]*:[^/'\s]*@[^'\s]*"
)


def to_json(model: object) -> str:
    """Takes a `FlowSpec`, a `Plan`, or any other frozen dataclass of the model."""
    return json.dumps(document(model), separators=(",", ":"))


def document(model: object) -> dict[str, object]:
    return {"version": FORMAT_VERSION, "kind": type(model).__name__, "content": plain(model)}


@cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def from_json(kind: type[Model], text: str | bytes) -> Model:
    try:
        stored = json.loads(text)
        if (stored["version"], stored["kind"]) != (FORMAT_VERSION, kind.__name__):
            raise FlowError(
                f"Expected a {kind.__name__} of format {FORMAT_VERSION}, but this is a "
                f"{stored['kind']} of format {stored['version']}."
            )
        model: Model = _adapter(cast(type, kind)).validate_python(stored["content"])
        return model
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"This is not the JSON of a {kind.__name__}: {error}") from None


def plain(value: object) -> object:
    """The value as lists and dictionaries, without the fields that are at their defaults."""
    if isinstance(value, str):
        return _URL_IN_SQL.sub(lambda found: shown(found[0]), value) if "://" in value else value
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if is_dataclass(value):
        return {
            field.name: field.metadata.get("serialized_by", plain)(item)
            for field in fields(value)
            if (item := getattr(value, field.name)) != field.default or field.name == "verb"
        }
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return value.total_seconds() if isinstance(value, timedelta) else value
