"""All that a function's results depend on besides its inputs, or why that cannot be told.

A fingerprint leaves out what it cannot see, and what differs between machines. For results that
outlive their run that is not enough, so this digest is stricter, and is taken when a task runs.
"""

import dis
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from upath import UPath

from airflow_flowopt.model.fingerprints import digest
from airflow_flowopt.model.function import Function
from airflow_flowopt.runtime.files import stamp
from airflow_flowopt.runtime.functions.binding import prepare
from airflow_flowopt.runtime.functions.fingerprint import DEEPEST, Digest
from airflow_flowopt.runtime.functions.implementation import Implementation, Resource
from airflow_flowopt.runtime.functions.origins import (
    closure_of,
    imported_names,
    is_authors,
    is_ours,
    module_spec,
    nested_code,
    underlying,
)
from airflow_flowopt.runtime.host import Host
from airflow_flowopt.runtime.reuse.libraries import versions

# Their objects hold nothing for a result to depend on, besides what a fingerprint covers.
_SEEN_THROUGH = frozenset(
    {"_thread", "threading", "logging", "structlog", "typing", "builtins", "airflow_flowopt"}
)
# The modules that compiled packages make up for the types of their functions.
_COMPILERS = ("_cython_", "pybind11_", "nanobind")
_CHANGING = frozenset({"now", "utcnow", "today", "time_ns", "uuid1", "uuid4", "urandom"})
_SEEDING = frozenset({"seed", "Random", "default_rng", "RandomState"})
_AIRFLOW_STATE = frozenset({"Variable", "Connection", "BaseHook", "get_current_context"})
_CONNECTION_FACTS = ("conn_type", "host", "port", "schema", "login", "extra")
_APPENDING = ("a", "ab", "at")
_LONGEST_PATH, _MOST_FILES = 1024, 1000


class Unknowable(Exception):
    """Its text is the reason."""


def provenance(function: Function, implementation: Implementation, host: Host) -> str:
    if implementation.python:
        raise Unknowable(f"{function.name} runs in an interpreter whose packages cannot be seen")
    resources = {k: v for k, v in implementation.bindings.items() if isinstance(v, Resource)}
    connections = [
        [host.redact(str(getattr(host.connection(each.conn_id), f))) for f in _CONNECTION_FACTS]
        for each in resources.values()
        if each.conn_id
    ]
    columns = [argument.column for argument in function.arguments if implementation.takes_table]
    given = prepare(function, implementation, host).values, resources, connections, columns
    form = implementation.inputs, implementation.returns, function.group_by
    strict = _StrictDigest(underlying(implementation.target), function)
    try:
        code = strict.of([implementation.target, given, form])
    except RecursionError:
        raise Unknowable(f"{function.name} uses data that is nested too deeply") from None
    libraries, unknown = versions(strict.modules)
    if unknown:
        raise Unknowable(f"{function.name} uses the module {unknown[0]}, which has no version")
    return digest(code, libraries, strict.surroundings(), platform.python_version_tuple()[:2])


class _StrictDigest(Digest):
    def __init__(self, root: Any, function: Function) -> None:
        super().__init__(root)
        self.modules = {"airflow_flowopt"}
        self._subject = function
        self._texts: set[str] = set()
        self._logs: set[str] = set()
        self._log_attributes: set[str] = set()
        self._reads_environment = False

    def of(self, value: Any) -> str:
        if len(self._path) > DEEPEST:
            raise RecursionError
        if type(value) is str or issubclass(type(value), PurePath):
            self._texts.add(str(value))
        return super().of(value)

    def surroundings(self) -> list[object]:
        """The files and environment variables that the code has names for."""
        texts = sorted(t for t in self._texts - self._logs if 0 < len(t) < _LONGEST_PATH)
        variables = [os.environ.get(text) for text in texts if self._reads_environment]
        places = (
            Path(folder, os.path.expanduser(text))
            for text in texts
            if not {".", os.sep}.isdisjoint(text) and text.strip(f".{os.sep}") and "\0" not in text
            for folder in ("", self._folder)
        )
        files = sorted({file for place in places for file in self._files_at(place)})
        return [variables, stamp([UPath(file) for file in files])]

    def _files_at(self, place: Path) -> list[str]:
        """A folder counts if it is small enough to be a model's, and is not the code's own."""
        if not os.path.isdir(place) or Path(self._folder).is_relative_to(place.absolute()):
            return [str(place.absolute())] if os.path.isfile(place) else []
        files: list[str] = []
        for folder, _, names in os.walk(place.absolute()):
            files += filter(os.path.isfile, (os.path.join(folder, name) for name in names))
            if len(files) > _MOST_FILES:
                raise Unknowable(f"{self._subject.name} names a folder of too many files")
        return [file for file in files if file not in self._logs]

    def _each(self, values: Any) -> list[str]:
        values = list(values)
        self._texts.update(value for value in values if type(value) is str)
        return super()._each(values)

    def _entries(self, mapping: Mapping[Any, Any]) -> list[str]:
        # An object's class, and so its methods, are seen before its attributes.
        logs = (v for k, v in mapping.items() if type(k) is str and k in self._log_attributes)
        self._logs.update(str(path) for path in logs if isinstance(path, str | PurePath))
        # In order, which decides the first match among rules.
        return self._each(part for entry in mapping.items() for part in entry)

    def _parts(self, value: Any) -> list[str]:
        if issubclass(type(value), ModuleType):
            filename = vars(value).get("__file__") or next(
                iter(vars(value).get("__path__", ())), ""
            )
            self._note_module(value.__name__, self._is_authors_file(filename))
        elif type(value) is FunctionType:
            is_theirs = self._is_authors_file(value.__code__.co_filename)
            self._note_module(str(value.__module__), is_theirs)
            if is_theirs:
                self._note_logs(value)
            else:  # A library's closure may hold the author's settings.
                return [*super()._parts(value), self.of(closure_of(value))]
        elif issubclass(type(value), type):
            self._note_module(value.__module__, self._is_authors_class(value))
        elif type(value) is type(len) or type(value).__module__.startswith(_COMPILERS):
            self._note_module(getattr(value, "__module__", None) or "builtins", False)
        elif value is os.environ:
            return ["environment"]
        return super()._parts(value)

    def _note_module(self, name: str, is_theirs: bool) -> None:
        if not is_theirs and not name.startswith(_COMPILERS):
            self.modules.add(name.partition(".")[0])

    def _code(self, code: CodeType) -> list[str]:
        names = {*code.co_names, *code.co_freevars}
        self._reads_environment |= not names.isdisjoint({"environ", "getenv"})
        changing = names & _AIRFLOW_STATE
        if self._subject.effect == "pure":
            changing |= names & _CHANGING
            if "random" in names and names.isdisjoint(_SEEDING):
                changing.add("random")
        if changing:
            raise Unknowable(
                f"{self._subject.name} uses {min(changing)}, which may give something else each run"
            )
        return super()._code(code)

    def _imports(self, code: CodeType, package: str | None) -> list[str]:
        for name in imported_names(code, package):
            top = name.partition(".")[0]
            if spec := module_spec(top):
                where = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
                self._note_module(top, is_authors(where) and not is_ours(where))
        return super()._imports(code, package)

    def _state(self, value: Any) -> list[str]:
        cls, seen = type(value), super()._state(value)
        library = cls.__module__.partition(".")[0]
        if library == "builtins" and hasattr(cls, "__next__"):
            raise self._opaque(value)
        is_plain = library in sys.stdlib_module_names or library in ("numpy", "pyarrow")
        if (
            library in _SEEN_THROUGH
            or self._is_authors_class(cls)
            or (is_plain and library != "collections" and any(self._content(value)))
        ):
            return seen
        # What pickling would need to rebuild an object is all of its state. Nothing is pickled.
        try:
            parts = value.__reduce_ex__(4)
        except Exception:
            raise self._opaque(value) from None
        if isinstance(parts, str):
            return [*seen, parts]
        return seen + self._each([*parts[:3], *(list(items or ()) for items in parts[3:5])])

    def _opaque(self, value: Any) -> Unknowable:
        return Unknowable(
            f"{self._subject.name} uses a {type(value).__name__}, whose state cannot be read. "
            "Build it in a resource()"
        )

    def _note_logs(self, function: Any) -> None:
        """A file that the code only appends to changes with each call, and decides nothing."""
        known = {**function.__globals__, **closure_of(function)}
        for step in _opened_to_append(function.__code__):
            value = step.argval if step.opname == "LOAD_CONST" else known.get(step.argval)
            if step.opname == "LOAD_ATTR":
                self._log_attributes.add(step.argval)
            elif isinstance(value, str | PurePath):
                self._logs.add(str(value))


def _opened_to_append(code: CodeType) -> Iterator[dis.Instruction]:
    """What is loaded as `x` in `open(x, "a")`, `open(self.x, "a")` or `x.open("a")`."""
    for each in nested_code(code):
        loads = [
            step
            for step in dis.get_instructions(each)
            if step.opname.startswith("LOAD") and isinstance(step.argval, str)
        ]
        for place, mode in enumerate(loads):
            before = loads[max(place - 3, 0) : place]
            is_mode = mode.opname == "LOAD_CONST" and mode.argval in _APPENDING
            if is_mode and len(before) > 1 and any(step.argval == "open" for step in before):
                yield before[-2] if before[-1].argval == "open" else before[-1]
