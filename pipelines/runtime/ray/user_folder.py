"""The part of the user's folder that travels to a cluster: code and small assets, not data."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ....operators.errors import UsageError
from ....operators.storage import ScratchFolder
from ....operators.units import format_size

_LARGEST_FILE, _MOST_BYTES, _MOST_FILES = 10 * 10**6, 200 * 10**6, 10_000
_LEFT_BEHIND = ("__pycache__", "node_modules", "rollmill")  # A copy of rollmill would hide the nodes' own.


@contextlib.contextmanager
def packed(folder: Path) -> Iterator[Path]:
    """A copy of the folder's files, of its `assets`, and of each subfolder that has Python within two levels."""
    scratch = ScratchFolder()
    try:
        size = 0
        for count, file in enumerate(_files(folder, top=True), start=1):
            size += file.stat().st_size
            if count > _MOST_FILES or size > _MOST_BYTES:
                raise UsageError(
                    f"{folder} is sent to the cluster for its modules, and holds more than {_MOST_FILES:,} files or "
                    f"{format_size(_MOST_BYTES)}. Run from a folder that has only the code."
                )
            copy = scratch.path / file.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        yield scratch.path
    finally:
        scratch.remove()


def _files(folder: Path, *, top: bool = False) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _LEFT_BEHIND or not os.access(path, os.R_OK):
            continue
        if path.is_file():
            if path.stat().st_size <= _LARGEST_FILE:
                yield path
        elif path.is_dir() and not _is_environment(path):
            links_back_up = folder.resolve().is_relative_to(path.resolve())
            if not links_back_up and (not top or _has_code(path)):
                yield from _files(path)


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _has_code(folder: Path) -> bool:
    return folder.name == "assets" or any(folder.glob("*.py")) or any(folder.glob("*/*.py"))
