"""Making room for an export, and publishing files only when they are whole."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import ConflictError, UsageError
from ..storage import Location, ScratchFolder, failures, local
from ..storage.location import in_parallel
from .target import Target

UNFINISHED = ".rollmill-unfinished"
_PARTIAL = ".rollmill-partial"


def check_free(target: type[Target], destination: Location, corpus: Location, *, overwrite: bool) -> None:
    """`overwrite` replaces an export, never other files. What an interrupted export left needs no permission."""
    if destination == corpus or destination.relative_to(corpus) or corpus.relative_to(destination):
        raise UsageError(f"The destination {destination} overlaps the corpus {corpus}. Choose a place beside it.")
    if (info := destination.info()) is None:
        return
    if info.is_folder == target.is_one_file(destination):
        wanted = "a file, such as demos.hdf5 or buffer.zarr.zip" if info.is_folder else "a folder"
        raise UsageError(f"{destination} is a {'folder' if info.is_folder else 'file'}; this export is {wanted}.")
    names = {child.name for child in destination.children()} - {".DS_Store"}
    if others := names - {*target.entries, UNFINISHED}:
        raise ConflictError(f"{destination} holds other files, such as {min(others)!r}. Choose a new or empty folder.")
    if names and UNFINISHED not in names and not (destination / target.last_file).exists():
        raise ConflictError(
            f"{destination} holds other files: it has {min(names)!r}, but without {target.last_file} it is no such "
            "export. Choose a new or empty folder."
        )
    if not overwrite and (not info.is_folder or (names and UNFINISHED not in names)):
        raise ConflictError(f"{destination} exists. Nothing was written. Replace it with --overwrite, or name another.")


def clear_folder(target: type[Target], folder: Location) -> None:
    (folder / UNFINISHED).write(b"This export is not finished. Running the same command again starts it afresh.\n")
    (folder / target.last_file).remove()
    for name in target.entries:
        remove_tree(folder / name)


def remove_tree(place: Location) -> None:
    if not place.is_local:
        in_parallel(lambda file: (place / file.name).remove(), place.files())
        place.remove()
    elif os.path.isdir(place.path) and not os.path.islink(place.path):
        with writing(place):
            shutil.rmtree(place.path)
    else:
        place.remove()


def beside(destination: Location, suffix: str = "") -> Location:
    """Where the makings of one file wait. `remove_leftovers` clears what a kill left there."""
    return destination.parent / f".{destination.name}{_PARTIAL}{suffix}"


@contextlib.contextmanager
def writing(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failures.explain(error, "write", place) from error


class WholeFile:
    """A local file to fill, which becomes `destination` on `publish` and is otherwise removed."""

    def __init__(self, destination: Location) -> None:
        self._destination = destination
        self._scratch = None if destination.is_local else ScratchFolder()
        self.path = self._scratch.path / "file" if self._scratch else Path(beside(destination, f".{os.getpid()}").path)
        with writing(destination):
            local.make_folder(self.path.parent)

    def publish(self) -> None:
        if self._scratch:
            self._destination.upload(self.path)
            return
        with writing(self._destination):
            local.sync(self.path)
            os.replace(self.path, self._destination.path)

    def __enter__(self) -> WholeFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.path.unlink(missing_ok=True)


def remove_leftovers(destination: Location) -> None:
    prefix = beside(destination).name
    for child in destination.parent.children():
        if child.name.startswith(prefix):
            remove_tree(destination.parent / child.name)
