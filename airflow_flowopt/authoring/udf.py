"""`udf`: says what a Python function may be trusted with, and leaves it an ordinary function."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import MethodType, NoneType
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

from airflow_flowopt.authoring.annotations import Scope, local_names
from airflow_flowopt.authoring.bindings import to_binding
from airflow_flowopt.authoring.signatures import Role, Shape, Signature
from airflow_flowopt.authoring.traits import Options, Traits
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.function import Function
from airflow_flowopt.model.schema import Column, Schema
from airflow_flowopt.model.traits import Traits as Kind
from airflow_flowopt.runtime.functions.fingerprint import fingerprint
from airflow_flowopt.runtime.functions.implementation import (
    Binding,
    Constant,
    Implementation,
    Resource,
    Template,
)
from airflow_flowopt.runtime.functions.origins import origin_of, underlying
from airflow_flowopt.runtime.functions.values.types import NULL

P = ParamSpec("P")
R = TypeVar("R")


class Udf(Generic[P, R]):
    """A function with its traits and bindings. Calling it calls the function."""

    __name__: str

    def __init__(
        self,
        target: Callable[P, R],
        traits: Traits,
        bound: Mapping[str, Binding | str],
        local_types: Mapping[str, Any],
    ) -> None:
        functools.update_wrapper(self, target, updated=())
        self.__name__ = _name_of(target)
        self._target, self._traits, self._bound = target, traits, bound
        self._local_types = local_types
        self._constants = {k: v.value for k, v in bound.items() if isinstance(v, Constant)}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not self._constants:
            return self._target(*args, **kwargs)
        by_position = inspect.signature(self._target).bind_partial(*args).arguments
        constants = {k: v for k, v in self._constants.items() if k not in by_position}
        target: Callable[..., R] = self._target
        return target(*args, **(constants | kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> "Udf[..., R]":
        return self if instance is None else self._around(MethodType(self._target, instance))

    def __repr__(self) -> str:
        return f"<udf {self._label()}>"

    @property
    def declared_name(self) -> str | None:
        return self._traits.name

    def bind(self, /, **parameters: object) -> "Udf[..., R]":
        """A copy whose parameters are fed from other columns, or from no column at all.

        A string names a column, unless it holds Jinja. Any other value is a constant. See also
        `constant`, `param` and `resource`.
        """
        self._signature().check_names(parameters)
        bound = {**self._bound, **{name: to_binding(value) for name, value in parameters.items()}}
        return Udf(self._target, self._traits, bound, self._local_types)

    def _around(self, target: Callable[..., R]) -> "Udf[..., R]":
        return Udf(target, self._traits, self._bound, self._local_types)

    def _label(self) -> str:
        origin = origin_of(self._target)
        return f"'{self.__name__}' ({origin})" if origin else f"'{self.__name__}'"

    def _signature(self) -> Signature:
        scope = Scope(getattr(underlying(self._target), "__globals__", {}), self._local_types)
        return Signature(self._target, f"The function {self._label()}", scope)


@overload
def udf(function: Callable[P, R], /, **options: Unpack[Options]) -> Udf[P, R]: ...
@overload
def udf(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Udf[P, R]]: ...
def udf(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Annotate a function for use in a flow.

    :param pure: same input, same output, no effects. It may be moved, dropped and parallelized.
    :param external: asks a service or a model. It may be spared rows and called side by side.
    :param name: of its step, by default the function's own.
    :param returns: the type of one result, where the annotation cannot say it.
    :param cost: seconds a row, until that is measured.
    :param selectivity: the share of rows that it keeps as a filter, until that is measured.
    :param after: names of steps that it never runs ahead of.
    :param retries: how often a call that raised is repeated.
    :param timeout: seconds that one call may take.
    :param on_error: what a failed row does: "fail" the run, give "null", or be a "reject".
    :param max_rejects: more failed rows than this fail the run.
    :param price: dollars a call.
    :param max_calls: a hard cap on the calls of a run, retries included.
    :param concurrency: calls at once, by default 8.
    :param rate_limit: calls a second.
    :param share_calls: whether equal inputs share one call.
    :param reuse: keep its results by input for later runs: for good, or for a timedelta.
    :param batch_size: the most rows that a batch function gets in one call.
    :param python: the interpreter of another environment to run it in.
    :param kind: what it is a kind of, refined from one in `kinds`. Implies `pure`.
    :param reads: the columns that a table function is handed.
    :param writes: the columns that a table function adds or replaces, or these with their types.
    :param row_wise: a table function's result for a row depends on that row alone.
    :param per_group: or on the rows that are equal to it in these columns.
    """
    traits = Traits.of(options)

    def decorate(target: Callable[P, R]) -> Udf[P, R]:
        inner = _as_udf(target)
        return Udf(inner._target, traits, inner._bound, inner._local_types)

    return decorate if function is None else decorate(function)


def with_settings(function: Callable[..., Any], options: Mapping[str, Any]) -> Udf[..., Any]:
    """The function with more keywords of `udf`, beside those of its decorator."""
    inner = _as_udf(function)
    return Udf(inner._target, inner._traits.adding(options), inner._bound, inner._local_types)


def declaring(function: Callable[..., Any], options: Mapping[str, Any]) -> Udf[..., Any]:
    """The function with what a call of `apply` adds to its traits."""
    inner = _as_udf(function)
    return Udf(inner._target, inner._traits.declaring(options), inner._bound, inner._local_types)


def describe(function: Callable[..., Any], role: Role, /) -> tuple[Function, Implementation]:
    """What the optimizer knows of a function in this role, and what the runtime calls."""
    annotated = _as_udf(function)
    target, traits = annotated._target, annotated._traits
    signature = annotated._signature()
    shape = signature.shape(role, annotated._bound, traits.returns)
    if role == "table" and traits.writes:
        shape = signature.declared(shape, traits.columns_read, traits.writes)
    if problem := _misdeclaration(traits, role) or _misuse(target, traits, role, shape):
        raise FlowError(f"The function {annotated._label()} {problem}")
    returns_record = shape.returns is not None and shape.returns.name == "STRUCT"
    bindings = sorted(shape.bindings.items())
    columns = [(argument.parameter, argument.column) for argument in shape.arguments]
    described = Function(
        name=traits.name or annotated.__name__,
        fingerprint=fingerprint(
            target, bindings, columns, shape.inputs, shape.returns, traits.python, traits.group_by
        ),
        effect=traits.effect,
        arguments=tuple(shape.arguments),
        defaults=tuple(shape.defaults),
        outputs=_outputs(role, shape),
        returns_record=returns_record,
        batched=shape.batched,
        templates=tuple(each.text for _, each in bindings if isinstance(each, Template)),
        cost=traits.cost,
        selectivity=traits.selectivity,
        after=traits.after,
        retries=traits.retries,
        timeout=traits.timeout,
        on_error=traits.on_error,
        max_rejects=traits.max_rejects,
        price=traits.price,
        max_calls=traits.max_calls,
        concurrency=traits.calls_at_once,
        rate_limit=traits.rate_limit,
        share_calls=traits.share_calls or (traits.external and bool(traits.reuse)),
        kind=traits.kind,
        group_by=traits.group_by,
        reuse=bool(traits.reuse),
        max_age=traits.reuse.total_seconds() if isinstance(traits.reuse, timedelta) else None,
    )
    implementation = Implementation(
        target=target,
        identity=_identity([target, role, vars(traits), sorted(annotated._bound.items())]),
        origin=origin_of(target),
        inputs=tuple(shape.inputs),
        bindings=shape.bindings,
        positional=tuple(shape.positional),
        returns=shape.returns,
        is_async=any(map(inspect.iscoroutinefunction, (target, underlying(target)))),
        batch_size=traits.batch_size,
        python=traits.python,
    )
    return described, implementation


def _as_udf(function: Any) -> Udf[..., Any]:
    if isinstance(function, Udf):
        return function
    if isinstance(function, functools.partial) and isinstance(function.func, Udf):
        inner = function.func
        return inner._around(functools.partial(inner._target, *function.args, **function.keywords))
    if not callable(function):
        raise FlowError(f"Expected a function, but got a {type(function).__name__}.")
    return Udf(function, Traits(), {}, local_names(underlying(function)))


def _name_of(target: Any) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    return str(getattr(target, "__name__", type(target).__name__)).strip("<>")


def _misdeclaration(traits: Traits, role: Role) -> str | None:
    options = traits.for_tables_only()
    if traits.kind and role != "row" and not options:
        return "has a kind, which is for row functions and those with `reads=` and `writes=`."
    if not options:
        return None
    if role != "table":
        return f"is not used with `.apply`, so `{options[0]}=` does not apply to it."
    if not traits.columns_read or not traits.writes:
        missing = "writes" if traits.columns_read else "reads"
        return f"declares `{options[0]}=`, so it must also name its columns in `{missing}=`."
    if traits.external:
        return "is external, which a function with `writes=` cannot be. Make it a batch function."
    return None


def _misuse(target: Any, traits: Traits, role: Role, shape: Shape) -> str | None:
    yields = inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target)
    if yields and role != "source":
        return "uses `yield`, which only a source may. Return the result instead."
    if (
        role != "row"
        and not (traits.row_wise and traits.pure)
        and (options := traits.for_rows_only())
    ):
        return f"is not called row by row, so `{options[0]}=` does not apply to it."
    if traits.batch_size and not shape.batched:
        return "takes single values, so `batch_size=` does not apply to it."
    if traits.reuse and not all(column.type for column in _outputs(role, shape)):
        return "declares no type for its result, which `reuse=` needs."
    if role == "sink" and traits.effect != "unknown":
        return f"is a sink, which changes something, so it cannot be {traits.effect}."
    streams = [each.parameter for each in shape.inputs if each.form in ("reader", "rows")]
    if streams and (traits.retries or traits.python):
        option = "retries" if traits.retries else "python"
        return (
            f"takes '{streams[0]}' as a stream, which `{option}=` cannot work with. "
            "Take it as a table or a list."
        )
    return None


def _outputs(role: Role, shape: Shape) -> Schema:
    if shape.returns is None:
        return (Column("value", ""),) if role == "row" else ()
    if shape.returns.name == "STRUCT":
        members = shape.returns.members.items()
        return tuple(Column(name, "" if type_ == NULL else str(type_)) for name, type_ in members)
    return (Column("value", str(shape.returns)),)


@dataclass(frozen=True, eq=False)
class _Same:
    """Equal only for the very same object, whatever that says about equality."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _identity(value: object) -> Hashable:
    # By `repr`, since 1, 1.0 and True are equal but are different constants.
    if type(value) in (NoneType, bool, int, float, str, bytes):
        return repr(value)
    if type(value) is list or type(value) is tuple:
        return type(value), *map(_identity, value)
    if type(value) is dict:
        return dict, _identity(list(value.items()))
    if isinstance(value, Constant | Template | Resource | Kind):
        return type(value).__name__, _identity(vars(value))
    if isinstance(value, MethodType):
        return _Same(value.__self__), _Same(value.__func__)
    return _Same(value)
