"""Writes the examples' made-up data."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

WRITERS = {".csv": pyarrow.csv.CSVWriter, ".parquet": pyarrow.parquet.ParquetWriter}


def write_unless_there(path: Path, blocks: Iterator[pa.Table]) -> None:
    """An interrupted write leaves no file that the next run would take for complete."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    first = next(blocks)
    with WRITERS[path.suffix](partial, first.schema) as writer:
        writer.write_table(first)
        for block in blocks:
            writer.write_table(block)
    with suppress(FileExistsError):  # Another run got there first, and may be reading its file.
        path.hardlink_to(partial)
    partial.unlink()
