"""What a worker on another machine must have: the same rollmill, and a way to the job's files.

Every node is asked before the work starts. Each worker asks itself again before its first piece, which covers the
nodes that join later.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import xxhash

from ....operators.errors import StorageError, WorkerError
from ....operators.storage import Location

_PACKAGE = Path(__file__).parents[3]


@dataclass(frozen=True)
class Build:
    version: str
    digest: str  # Of the source, since two checkouts may share a version.
    home: str

    def __str__(self) -> str:
        return f"rollmill {self.version} ({self.digest})"


@cache
def this_build() -> Build:
    digest = xxhash.xxh3_64()
    for folder in ("operators", "pipelines"):
        for file in sorted((_PACKAGE / folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return Build(metadata.version("rollmill"), digest.hexdigest()[:8], f"{socket.gethostname()}:{_PACKAGE.resolve()}")


@dataclass(frozen=True)
class Need:
    place: Location
    witness: str | None = None  # For a local place: a path that is there only if the disk is the driver's.

    def check(self, node: str) -> None:
        if self.witness is None:
            try:
                self.place.info()
            except StorageError as error:
                raise WorkerError(
                    f"The workers on {node} cannot reach {self.place}, though the driver can. {error}"
                ) from error
        elif not _is_visible(self.witness):
            raise WorkerError(
                f"{self.place} is a local path, and the workers on {node} do not share that disk with the driver, so "
                "they would use other files than it. Use a bucket, mount one disk at that path on every node, or "
                "run without the cluster."
            )


def _is_visible(path: str) -> bool:
    if not os.path.exists(path):
        for folder in reversed(Path(path).parents):  # NFS remembers that a name was absent, until a listing.
            with contextlib.suppress(OSError):
                os.listdir(folder)
    return os.path.exists(path)


@dataclass(frozen=True)
class Requirements:
    build: Build
    needs: tuple[Need, ...] = ()

    def check(self) -> None:
        node, own = socket.gethostname(), this_build()
        if own.home != self.build.home and str(own) != str(self.build):
            raise WorkerError(
                f"The workers on {node} have {own}, and the driver has {self.build}. Install the same on every node."
            )
        for need in self.needs:
            need.check(node)


def reading(places: Iterable[Location]) -> list[Need]:
    """One place stands for all in its bucket, and one local file for all in its folder."""
    needs: dict[tuple[str, ...], Need] = {}
    for place in map(_above_pattern, places):
        if not place.is_local:
            needs[*place.url.split("/")[:3], repr(place.options)] = Need(place)
        elif os.path.exists(place.path):
            folder = place.path if os.path.isdir(place.path) else place.parent.path
            needs[(folder,)] = Need(place, _first_inside(place.path))
    return list(needs.values())


def _above_pattern(place: Location) -> Location:
    while place.is_local and set(place.path) & set("*?[") and not os.path.exists(place.path):
        place = place.parent
    return place


def _first_inside(path: str) -> str:
    """A mount point is there even where nothing is mounted."""
    with contextlib.suppress(OSError, StopIteration), os.scandir(path) as entries:
        return next(entry.path for entry in entries if not entry.name.startswith("."))
    return path


@contextlib.contextmanager
def writing(place: Location) -> Iterator[Need]:
    """Another node may have a folder of the same name, so a local one holds a marker while the job runs."""
    if not place.is_local:
        yield Need(place)
        return
    is_new = not os.path.exists(place.path)
    marker = place / f".{secrets.token_hex(8)}.tmp"
    marker.write(b"")
    try:
        yield Need(place, marker.path)
    finally:
        marker.remove()
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(place.path)  # Only if nothing was written.
