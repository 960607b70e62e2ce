"""Frozen dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class as its module is imported. Every task
and every parse of a DAG file imports some hundreds of classes, and uses few of them.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import FrozenInstanceError, dataclass, field, fields, make_dataclass
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

Class = TypeVar("Class")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[Class]) -> type[Class]:
    """As `dataclass(frozen=True)`, but only `__init__` is compiled, when it is first called."""
    made: Any = cls
    made.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` works out a signature for it.
    dataclass(made, init=False, repr=False, eq=False)
    compared = _values_of([part.name for part in fields(made) if part.compare])

    def first_init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        made.__init__ = _compiled_init(made)
        made.__init__(self, *args, **kwargs)

    def equals(self: Any, other: Any) -> Any:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    methods = {
        "__init__": first_init,
        "__eq__": equals,
        "__hash__": lambda self: hash(compared(self)),
        "__repr__": _described,
        "__setattr__": _refuse_change,
        "__delattr__": _refuse_change,
    }
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _values_of(names: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda instance: tuple(getattr(instance, name) for name in names)


def _compiled_init(cls: Any) -> Any:
    namespace = {
        name: getattr(cls, name) for name in ("__doc__", "__post_init__") if name in dir(cls)
    }
    parts = [(part.name, Any, copy(part)) for part in fields(cls)]
    twin = make_dataclass(
        cls.__name__, parts, namespace=namespace, frozen=True, repr=False, eq=False
    )
    return vars(twin)["__init__"]


def _described(self: Any) -> str:
    shown = (f"{part.name}={getattr(self, part.name)!r}" for part in fields(self) if part.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse_change(self: Any, name: str, *_: object) -> None:
    raise FrozenInstanceError(f"cannot change the field {name!r}")
