"""The kinds of operator that an author refines, for `udf(kind=...)`.

    LOWER = kinds.NORMALIZER.refine("lower-caser", commutes=["trimmer"])

A kind inherits `absorbs_repeat`, `commutes` and `prerequisites` from its parent, and is a kind of
each of its ancestors wherever another kind names one.
"""

from dataclasses import fields, replace
from typing import Any

from airflow_flowopt.model import traits
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.traits import MAP, Traits

__all__ = ["MAP", "NORMALIZER"]

NORMALIZER = MAP.refine("normalizer", absorbs_repeat=True)
"""Brings a value into a form in which it then leaves it."""

# Rules and cost models know these by name, so another kind of such a name would get their rights.
BUILT_IN = frozenset(
    {
        *(each.kind for each in vars(traits).values() if isinstance(each, Traits)),
        *(each.kind for each in traits.JOINS.values()),
        *("pure function", "external function", "unannotated function", "Airflow operator"),
        *("window", "volatile", "query", "copy", "implied filter"),
    }
)
_AUTHORS_TRAITS = ("absorbs_repeat", "commutes", "prerequisites")


def checked(kind: object) -> Traits | None:
    """The kind as a plan holds it, or None if it says no more than that a function is pure."""
    if kind == MAP:
        return None
    if not isinstance(kind, Traits) or kind.is_a[-len(MAP.kinds) :] != MAP.kinds:
        shown = f"the kind '{kind.kind}'" if isinstance(kind, Traits) else repr(kind)
        raise FlowError(
            f'udf(kind=...) takes a kind of map, such as kinds.MAP.refine("stemmer"), not {shown}.'
        )
    for name in kind.kinds[: -len(MAP.kinds)]:
        if not isinstance(name, str) or not name.strip():
            raise FlowError(f"A kind's name is text, not {name!r}.")
        if name in BUILT_IN:
            raise FlowError(f"'{name}' is a built-in kind. Refine kinds.MAP under another name.")
    for name in (field.name for field in fields(Traits)):
        is_own = name in ("kind", "is_a", *_AUTHORS_TRAITS)
        if not is_own and getattr(kind, name) != getattr(MAP, name):
            raise FlowError(
                f"The kind '{kind.kind}' sets {name}=, which follows from how a function is "
                f"called. A kind may set {', '.join(_AUTHORS_TRAITS)}."
            )
    if not isinstance(kind.absorbs_repeat, bool):
        raise FlowError(f"In the kind '{kind.kind}', absorbs_repeat= must be True or False.")
    return replace(
        kind,
        commutes=_names(kind, "commutes", kind.commutes),
        prerequisites=_names(kind, "prerequisites", kind.prerequisites),
    )


def _names(kind: Traits, trait: str, given: Any) -> tuple[str, ...]:
    several = given if isinstance(given, list | tuple) else [given]
    names = tuple(each.kind if isinstance(each, Traits) else each for each in several)
    if not all(isinstance(name, str) for name in names):
        raise FlowError(
            f"In the kind '{kind.kind}', {trait}= must list kinds or their names, not {given!r}."
        )
    return names
