"""Output files that appear whole or not at all."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from uuid import uuid4

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.files import shown
from airflow_flowopt.runtime.locations import explained, is_local, is_web

if TYPE_CHECKING:
    from upath import UPath

# These show an object only once its upload is complete; the rest need a rename.
_ATOMIC_UPLOADS = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "http", "https"}


class StagedFile:
    """Write to `path`, then `publish` or `discard`. Until then the target is as it was."""

    def __init__(self, target: UPath, scratch: Path) -> None:
        self._target = target
        with explained("write", target):
            if not is_web(target) and target.exists() and not target.is_file():
                raise FlowError(f"Cannot write '{shown(str(target))}': it is a folder or device.")
            self._local = Path(os.path.realpath(target.path)) if is_local(target) else None
            # Missing folders are made only by `publish`: the nearest one that exists is on the
            # same file system, which is all that a rename needs.
            near = self._local.parents if self._local else ()
            folder = next((parent for parent in near if parent.exists()), scratch)
            if not self._local:
                scratch.mkdir(parents=True, exist_ok=True)
            # Hidden from `find`. The suffix stays, because it chooses the compression.
            suffix = Path(urlsplit(target.path).path if is_web(target) else target.name).suffix
            self._staged = folder / f".flowopt-{uuid4().hex}{suffix}"
            self._staged.touch(exist_ok=False)
            if self._local and self._local.exists():
                self._staged.chmod(0o600)  # The file that it will replace may be private.
        self.path = str(self._staged)

    def publish(self) -> None:
        try:
            with explained("write", self._target):
                if self._local:
                    self._rename(self._local)
                else:
                    self._upload()
        finally:
            self.discard()

    def discard(self) -> None:
        """Does nothing after `publish`."""
        self._staged.unlink(missing_ok=True)

    def _rename(self, target: Path) -> None:
        _flush(self._staged)
        with suppress(FileNotFoundError):
            with suppress(PermissionError):
                os.chown(self._staged, -1, target.stat().st_gid)
            shutil.copymode(target, self._staged)
        target.parent.mkdir(parents=True, exist_ok=True)
        self._staged.replace(target)
        with suppress(OSError):  # Some file systems cannot flush a folder.
            _flush(target.parent)

    def _upload(self) -> None:
        target, fs = self._target, self._target.fs
        if target.protocol in _ATOMIC_UPLOADS:
            fs.put_file(self.path, target.path)
            return
        partial = target.with_name(self._staged.name)
        fs.makedirs(target.parent.path, exist_ok=True)
        try:
            fs.put_file(self.path, partial.path)
            fs.mv(partial.path, target.path)
        except BaseException:
            with suppress(Exception):
                fs.rm_file(partial.path)
            raise


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
