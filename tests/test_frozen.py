"""`frozen` must act as the standard library's decorator does. Stored hashes are of its `repr`."""

import copy
import pickle
from dataclasses import FrozenInstanceError, dataclass, field, replace
from functools import cached_property

import pytest

from airflow_flowopt.model.frozen import frozen
from airflow_flowopt.model.operations import Limit


def classes(decorator):
    @decorator
    class Empty:
        pass

    @decorator
    class Single:
        value: float

    @decorator
    class Parcel:
        name: str
        sizes: tuple = field(default_factory=tuple)
        secret: str = field(default="", repr=False)
        seen: float = field(default=0.0, compare=False)

        def __post_init__(self):
            if not self.name:
                raise ValueError("no name")

        @cached_property
        def kept(self):
            return object()

    return Empty, Single, Parcel


def observed(decorator):
    Empty, Single, Parcel = classes(decorator)
    parcel = Parcel("a", (1, 2), secret="s")
    values = [Empty(), Empty(), Single(1), Single(1.0), Single(float("inf")), (1,), parcel]
    values += [replace(parcel, seen=5), replace(parcel, secret="t"), Parcel(name="a")]
    return (
        list(map(repr, values)),
        list(map(hash, values)),
        [[one == other for one in values] for other in values],
        Parcel.__match_args__,
    )


def test_text_equality_and_hashes_are_those_of_a_frozen_dataclass():
    assert observed(frozen) == observed(dataclass(frozen=True))


def test_the_first_call_is_checked_as_later_ones_are():
    for arguments, error in (((), TypeError), (("",), ValueError)):
        Parcel = classes(frozen)[2]
        for _ in range(2):
            with pytest.raises(error):
                Parcel(*arguments)


def test_nothing_changes_but_a_cached_property():
    parcel = classes(frozen)[2]("a")
    with pytest.raises(FrozenInstanceError):
        parcel.name = "b"
    with pytest.raises(FrozenInstanceError):
        del parcel.name
    assert parcel.kept is parcel.kept


def test_copies_are_equal():
    assert pickle.loads(pickle.dumps(Limit(3))) == copy.deepcopy(Limit(3)) == Limit(3)
