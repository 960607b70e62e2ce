"""A format's rows before their types are settled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from airflow_flowopt.engines.duckdb.quoting import exact_paths
from airflow_flowopt.engines.duckdb.reading.sources import Source
from airflow_flowopt.engines.duckdb.reading.spelling import Spelling

FILE = "__flowopt_file"
"""The column that holds the path of each row's file."""
SAMPLE_ROWS = 200
NO_VALUES = '"NULL"'
"""DuckDB's type for a column without values, which goes with every other type."""


@dataclass(frozen=True)
class Field:
    name: str
    value: str
    """An expression over the table's source, which is called `raw`."""
    type: str = "VARCHAR"
    spellings: Sequence[Spelling] = ()
    """The types that its text may stand for, best first."""
    sample: Sequence[str] = ()
    """Some of that text. It saves work, and never decides a type alone."""
    unnamed: bool = False

    def for_declared(self, type_: str | None) -> "Field":
        """Mixed JSON values get to a declared type by way of their text."""
        if self.type == "JSON" and type_ not in (None, "JSON"):
            return replace(self, value=f"({self.value} ->> '$')", type="VARCHAR")
        return self


@dataclass(frozen=True)
class Table:
    source: str
    """What follows `FROM`."""
    fields: tuple[Field, ...]
    guard: str = "true"
    """A condition that raises on a row which the source must not hold."""
    delimiter: str | None = None
    sparse: bool = False
    """Whether a column may be absent just because no row has a value for it."""
    rows: int | None = None
    """If they have been counted already."""


EMPTY = Table(f"(SELECT '' AS {FILE} WHERE false)", (), sparse=True)


def reader(function: str, sources: Sequence[Source], *settings: str) -> str:
    """A call of one of DuckDB's readers that takes no meaning from the files' names."""
    paths = exact_paths(source.path for source in sources)
    common = [f"filename = '{FILE}'", "hive_partitioning = false"]
    if function != "read_parquet":
        common.append("compression = 'uncompressed'")
    return f"{function}({paths}, {', '.join([*common, *settings])})"
