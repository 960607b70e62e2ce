"""A task's folder on its own machine. A lock, which dies with the task, shows that it is in use."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _LOCK = "flowopt-", "flowopt.lock"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX) as folder,
        open(unnamed := Path(folder, "new.lock"), "w") as lock,
    ):
        # Named only once it is held, or a sweep could take the new folder for an abandoned one.
        fcntl.flock(lock, fcntl.LOCK_EX)
        unnamed.rename(unnamed.with_name(_LOCK))
        yield Path(folder)


def is_in_use(folder: str) -> bool:
    try:
        with open(os.path.join(folder, _LOCK)) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # Held, or another user's.
        return True
    return False


def abandoned() -> Iterator[Path]:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            is_ours = not folder.is_symlink() and (folder / _LOCK).is_file()
            if is_ours and not is_in_use(str(folder)):
                yield folder


def remove(folder: Path) -> None:
    """The lock goes last, so that a sweep that is itself killed leaves the rest to the next."""
    with suppress(OSError):
        for child in (child for child in folder.iterdir() if child.name != _LOCK):
            shutil.rmtree(child) if child.is_dir() else child.unlink()
        shutil.rmtree(folder)
