"""What a flow knows a source to be, and how a source as it is now is read to match."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from airflow_flowopt.model.fingerprints import digest
from airflow_flowopt.model.schema import Column, Schema

NO_VALUES = '"NULL"'


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    declared: str = ""
    """Its type in its database, which may say more, such as a length."""
    number: int = 0
    """What its database knows it by, whatever it is called."""
    aliases: tuple[str, ...] = ()
    """Other names that the source may have for it."""
    is_optional: bool = False
    """It is NULL where the source lacks it."""
    is_cast: bool = False
    """It is cast to this type for as long as every value fits."""

    @property
    def shown_type(self) -> str:
        return self.declared or self.type

    @property
    def is_settled(self) -> bool:
        """A column that has had no values yet says nothing about those to come."""
        return self.type != NO_VALUES


@dataclass(frozen=True)
class Parts:
    """The tables or neighbouring files that hold a source's rows since it moved."""

    names: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """The second is joined to the first on these. With none, one's rows follow the other's."""


@dataclass(frozen=True)
class Snapshot:
    columns: tuple[Field, ...]
    """As the flow sees them."""
    left_out: tuple[str, ...] = ()
    parts: Parts = Parts()
    oid: int = 0
    place: str = ""
    """A hash of the rendered name. Another day's file that is not there yet was not dropped."""
    version: str = ""
    """Of the files that were last compared."""
    was_adapted: bool = False
    """Whether the flow saw those files otherwise than it would have with no snapshot."""
    flow: str = ""
    """A hash of the flow that last ran on it."""
    has_decimal_commas: bool = False
    taken: float = field(default=0.0, compare=False)
    is_of_one_dag: bool = False
    """If not, every DAG that holds the flow may have run on it, and goes on from it."""

    @property
    def schema(self) -> Schema:
        return schema_of(self.columns)

    @property
    def terms(self) -> str:
        """A hash of all that decides how the source is read."""
        columns = [replace(column, number=0) for column in self.columns]
        return digest(columns, self.left_out, self.parts)


@dataclass(frozen=True)
class Found:
    """A source as it is now."""

    columns: tuple[Field, ...]
    oid: int = 0
    is_text: bool = False
    """Its types are only what its values suggest."""
    misfit: Callable[[Field, str], str | None] | None = None
    """A value of a column that another type cannot hold exactly. A table's cannot be asked."""
    completed: Callable[[str, str], str] | None = None
    """A nested type, with the parts that have had no values taken from another."""
    has_decimal_commas: bool = False

    def fits(self, column: Field, type_: str) -> bool:
        return self.misfit is not None and self.misfit(column, type_) is None


def schema_of(columns: tuple[Field, ...]) -> Schema:
    return tuple(Column(column.name, column.type) for column in columns)


def matched(snapshot: Snapshot, found: Found) -> list[tuple[Field, Field | None]]:
    """Each of the snapshot's columns, with the one that the source has for it."""
    present = {column.name.lower(): column for column in found.columns}
    own = {column.name.lower() for column in snapshot.columns}
    pairs = []
    for column in snapshot.columns:
        aliases = (name for name in reversed(column.aliases) if name.lower() not in own)
        names = (name.lower() for name in (column.name, *aliases))
        there = next((present[name] for name in names if name in present), None)
        if there and found.completed and column.is_settled and NO_VALUES in column.type:
            column = replace(column, type=found.completed(column.type, there.type))
        pairs.append((column, there))
    return pairs


def unmatched(snapshot: Snapshot, found: Found) -> list[Field]:
    known = {there.name.lower() for _, there in matched(snapshot, found) if there}
    known.update(name.lower() for name in snapshot.left_out)
    return [column for column in found.columns if column.name.lower() not in known]


def keeps_type(known: Field, there: Field, found: Found) -> bool:
    """Whether a column can be read as the type that the snapshot has for it."""
    if known.shown_type == there.shown_type:
        return True
    may_be_cast = found.is_text or known.is_cast or NO_VALUES in there.type
    return known.is_settled and may_be_cast and found.fits(there, known.type)


def presented(snapshot: Snapshot, found: Found) -> list[tuple[Field, Field | None]]:
    """The columns that the flow is to see, with where each comes from."""
    pairs = matched(snapshot, found)
    seen_as = {there.name: known for known, there in pairs if there}
    seen_as.update((column.name, column) for column in unmatched(snapshot, found))
    columns: list[tuple[Field, Field | None]] = []
    for there in (column for column in found.columns if column.name in seen_as):
        known = replace(seen_as[there.name], number=there.number)
        columns.append((known if keeps_type(known, there, found) else retyped(known, there), there))
    # Known columns keep their order, which a UNION or a file with no header goes by.
    places = {known.name: place for place, (known, _) in enumerate(pairs)}
    ordered = sorted(columns, key=lambda pair: places.get(pair[0].name, len(places)))
    if snapshot.parts.names:  # Then no one source has a place for the new ones.
        columns = ordered
    else:
        old = iter(ordered)
        columns = [next(old) if pair[0].name in places else pair for pair in columns]
    for position, (known, source) in enumerate(pairs):
        if source is None and known.is_optional:
            columns.insert(position, (known, None))
    return columns


def retyped(known: Field, there: Field) -> Field:
    return replace(known, type=there.type, declared=there.declared, is_cast=False)


def is_plain(columns: list[tuple[Field, Field | None]], found: Found) -> bool:
    """Whether the source can be read just as it is."""
    seen = [(seen.name, seen.type, there and there.name) for seen, there in columns]
    return seen == [(column.name, column.type, column.name) for column in found.columns]
