"""A folder's files at one moment, named by their content."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

# Kubernetes mounts a folder as links into `..data`. The last two are an editor's and our own.
_LEFT_OUT = (".git", "__pycache__")
_LEFT_OUT_PREFIXES = ("..", ".#", ".flowopt-")
_EXECUTABLE = 0o111


@dataclass(frozen=True)
class File:
    content: bytes
    is_executable: bool = False

    @property
    def mode(self) -> int:
        return 0o755 if self.is_executable else 0o644


@dataclass(frozen=True)
class Snapshot:
    files: Mapping[str, File]
    """By relative path."""

    @classmethod
    def of(cls, folder: Path, without: Sequence[Path] = ()) -> "Snapshot":
        paths = _files_in(folder, frozenset(path.resolve() for path in without))
        return cls(
            {
                path.relative_to(folder).as_posix(): File(
                    path.read_bytes(), bool(path.stat().st_mode & _EXECUTABLE)
                )
                for path in paths
            }
        )

    @classmethod
    def unzipped(cls, archive: bytes) -> "Snapshot":
        with ZipFile(BytesIO(archive)) as entries:
            return cls(
                {
                    entry.filename: File(
                        entries.read(entry), bool(entry.external_attr >> 16 & _EXECUTABLE)
                    )
                    for entry in entries.infolist()
                }
            )

    @cached_property
    def version(self) -> str:
        parts = [(n, f.mode, sha256(f.content).hexdigest()) for n, f in sorted(self.files.items())]
        return sha256(repr(parts).encode()).hexdigest()[:40]

    def zipped(self) -> bytes:
        with ZipFile(archive := BytesIO(), "w") as entries:
            for name, file in self.files.items():
                entry = ZipInfo(name)
                entry.external_attr = file.mode << 16
                entries.writestr(entry, file.content, ZIP_DEFLATED)
        return archive.getvalue()

    def install(self, versions: Path) -> Path:
        """Its folder among the versions, which appears whole or not at all."""
        if not (target := versions / self.version).is_dir():
            versions.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=versions.parent) as scratch:
                (staged := Path(scratch, "files")).mkdir()
                for name, file in self.files.items():
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    (staged / name).write_bytes(file.content)
                    (staged / name).chmod(file.mode)
                try:
                    staged.rename(target)
                except OSError:
                    if not target.is_dir():  # Or else another process has just done the same.
                        raise
        return target


def prune(versions: Path, keep: int) -> None:
    """Remove all but the versions that were served last."""
    for folder in sorted(versions.iterdir(), key=os.path.getmtime)[:-keep]:
        shutil.rmtree(folder, ignore_errors=True)


def _files_in(folder: Path, barred: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, as Airflow follows them, but not in a circle."""
    if (real := folder.resolve()) in barred:
        return
    for path in folder.iterdir():
        if path.name in _LEFT_OUT or path.name.startswith(_LEFT_OUT_PREFIXES):
            continue
        if path.is_dir():
            yield from _files_in(path, barred | {real})
        elif path.is_file() and os.access(path, os.R_OK):
            yield path
