"""Tells an author's own code from libraries."""

import dis
import functools
import inspect
import os
import sysconfig
from collections.abc import Callable
from types import CodeType
from typing import Any

PACKAGE = __name__.partition(".")[0]
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE_FOLDER)


def is_authors(filename: str) -> bool:
    return not (
        is_ours(filename)
        or filename.startswith((_STANDARD_LIBRARY, "<frozen"))
        or filename.endswith((".pyx", ".pxi", ".so"))
        or any(folder in filename for folder in _INSTALLED)
    )


def underlying(target: Callable[..., Any]) -> Any:
    """The plain function behind partials, decorators, methods and callable objects."""
    while True:
        if isinstance(target, functools.partial):
            target = target.func
        elif inspect.ismethod(target):
            target = target.__func__
        elif hasattr(target, "__wrapped__"):
            target = target.__wrapped__
        elif not inspect.isroutine(target) and inspect.isfunction(type(target).__call__):
            target = type(target).__call__
        else:
            return target


def place(filename: str, line: int | None) -> str:
    return f"{os.path.basename(filename)}:{line}"


def origin_of(target: Callable[..., Any]) -> str:
    code = getattr(underlying(target), "__code__", None)
    return place(code.co_filename, code.co_firstlineno) if code else ""


def nested_code(code: CodeType) -> list[CodeType]:
    """The code itself, and that of the functions, classes and comprehensions inside it."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(each for constant in inner for each in nested_code(constant))]


def global_names(code: CodeType) -> list[str]:
    names = (
        instruction.argval
        for each in nested_code(code)
        for instruction in dis.get_instructions(each)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    )
    return list(dict.fromkeys(names))


def closure_of(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
    return values
