"""A file or folder, wherever it is."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import posixpath
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path

from ..errors import MissingFileError, SourceError, StorageError, UsageError
from ..options import Place, StorageOptions
from . import failures, local, traffic
from .ranges import GAP_BYTES, ByteSpan, merge
from .scratch import ScratchFolder
from .store import PARALLEL_REQUESTS, PATTERN, FileInfo, Store, in_parallel

__all__ = ["PARALLEL_REQUESTS", "FileInfo", "Location", "in_parallel", "store_kinds"]

_REQUESTS_QUEUED = 1000
_LARGEST_MERGED_BYTES = 8 * 2**20
_ANY_OTHER = "generic.FsspecStore"
# Each class in `stores/`, with its schemes.
_KINDS = {
    "disk.DiskStore": ("file",),
    "s3.S3Store": ("s3", "s3a"),
    "gcs.GcsStore": ("gs", "gcs"),
    "azure.AzureStore": ("az", "abfs", "abfss"),
    "hub.HubStore": ("hf",),
    "web.WebStore": ("http", "https"),
}
_SCHEMES = {scheme: name for name, schemes in _KINDS.items() for scheme in schemes}


@cache
def _load(name: str) -> type[Store]:
    module, _, kind = name.partition(".")
    loaded: type[Store] = getattr(import_module(f".stores.{module}", __package__), kind)
    return loaded


def store_kinds() -> list[type[Store]]:
    return [_load(name) for name in _KINDS]


def _kind_of(scheme: str) -> type[Store]:
    name = _SCHEMES.get(scheme.lower(), _ANY_OTHER)
    if scheme == "hf" and _is_taken_over(scheme):
        name = _ANY_OTHER
    return _load(name)


def _is_taken_over(scheme: str) -> bool:
    """Whether the user has given fsspec a class of their own for the scheme."""
    registered = getattr(sys.modules.get("fsspec"), "registry", {}).get(scheme)
    return registered is not None and not registered.__module__.startswith("huggingface_hub.")


@dataclass(frozen=True)
class Location:
    """A path or URL with its storage options. It pickles, survives a fork and prints without secrets.

    Names are literal, never patterns. Passing failures are retried, and every other one raises `StorageError`.
    """

    scheme: str
    path: str
    options: StorageOptions = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def parse(cls, place: Place | Location, options: StorageOptions | None = None) -> Location:
        if isinstance(place, Location):
            return place
        if not isinstance(place, str | os.PathLike):
            raise UsageError(f"Expected a path or a URL, found {place!r:.80}. An open corpus has its own as `.url`.")
        text = os.fspath(place)
        scheme, separator, path = text.partition("://")
        if not text or (separator and not path.strip("/")):
            raise UsageError(f"Expected a path or a URL such as s3://bucket/prefix, found {text!r}.")
        if not separator:
            return cls("file", local.absolute(text))
        scheme, path = _kind_of(scheme).parse(scheme, path)
        if scheme == "file":
            return cls(scheme, path)
        return cls(scheme, path, dict(options or {}))

    def __str__(self) -> str:
        return self._kind.shown(self.scheme, self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def url(self) -> str:
        """The address with any secret in it. Use `str` for messages and records."""
        return f"{self.scheme}://{self.path}"

    @property
    def _kind(self) -> type[Store]:
        return _kind_of(self.scheme)

    @property
    def store(self) -> Store:
        return self._kind.shared(self.scheme, self.path, self.options)

    @property
    def is_local(self) -> bool:
        """Whether `path` is one for the operating system, so that reading it has no latency worth hiding."""
        return self.scheme == "file"

    @property
    def can_list(self) -> bool:
        """A web server may list nothing, and never lists sizes."""
        return self._kind.can_list

    @property
    def identity(self) -> str:
        """The address for records. It is the same for every revision."""
        return self._kind.shown(self.scheme, self._kind.split_revision(self.path)[0])

    def earlier_identities(self, revision: str | None) -> list[str]:
        """What the first release recorded in place of `identity`, for an address that was given with this revision."""
        return [f"{self.scheme}://{path}" for path in self._kind.earlier_paths(self.path, revision)]

    @property
    def revision(self) -> str | None:
        return self._kind.split_revision(self.path)[1]

    def pinned(self) -> Location:
        """What is here now. In a store that has revisions, that stays the same whatever is published later."""
        return self.with_path(self.store.pin(self.path))

    def with_path(self, path: str) -> Location:
        """Another place of the same store."""
        return Location(self.scheme, path, self.options)

    @property
    def endpoint(self) -> str | None:
        """The server of a bucket, without secrets, wherever it was configured. Two servers may share a URL."""
        return self.store.endpoint(self.path)

    @property
    def name(self) -> str:
        return self._kind.to_names(posixpath.basename(self.identity))

    @property
    def parent(self) -> Location:
        return self.with_path(posixpath.dirname(self.path) or self.path)

    def relative_to(self, folder: Location) -> str | None:
        """The path below `folder`, if this lies inside it."""
        below = self.identity.removeprefix(folder.identity.rstrip("/") + "/")
        if below == self.identity:
            return None
        return self._kind.to_names(below)

    def resolved(self) -> Location:
        """The same place, without links on the way."""
        if self.is_local:
            return Location(self.scheme, os.path.realpath(self.path))
        return self

    def overlaps(self, other: Location) -> bool:
        """Whether the two are one place, or one lies inside the other."""
        ours, theirs = (f"{place.resolved()}".rstrip("/") + "/" for place in (self, other))
        return ours.startswith(theirs) or theirs.startswith(ours)

    def __truediv__(self, relative: str) -> Location:
        """A place inside this folder. Paths come from data, so one that leads outside is refused."""
        inner = posixpath.normpath(relative)
        if inner.startswith(("/", "../")) or inner == ".." or "\0" in inner:
            message = f"The path {relative!r} leads outside {self}. Only files inside it are read."
            raise SourceError(message, file=self, reason=f"the path {relative!r} leads outside it")
        if inner == ".":
            return self
        return self.with_path(posixpath.join(self.path, self._kind.to_path(inner)))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Bytes `start:stop`, fewer if the file ends first."""
        if stop is not None and stop <= start:
            return b""
        try:
            data = self.store.read(self.path, start, stop)
        except StorageError as error:
            if failures.reply_of(error)[0] != 416:  # The range starts at the end, as any of an empty file does.
                raise
            return b""
        if stop is not None and len(data) > stop - start:
            reason = "the server ignores byte ranges"
            message = f"Cannot read part of {self}: {reason}. Download the file first."
            raise StorageError(message, file=self, reason=reason)
        return data

    def read_ranges(self, ranges: Sequence[ByteSpan]) -> list[memoryview]:
        """The bytes of each `(start, stop)`. Near neighbours share a request, and requests run side by side."""
        if self.is_local:
            try:
                return local.read_ranges(self.path, ranges)
            except OSError as error:
                raise failures.explain(error, "read", self) from error
        merged = merge(ranges, GAP_BYTES, _LARGEST_MERGED_BYTES)
        blocks = in_parallel(lambda span: memoryview(self.read(*span)), merged)
        firsts = [first for first, _ in merged]
        pieces = []
        for start, stop in ranges:
            block = bisect.bisect_right(firsts, start) - 1
            pieces.append(blocks[block][start - firsts[block] : stop - firsts[block]])
        return pieces

    def expect_whole(self) -> None:
        """Say that all of this file is about to be read, in parts. A store that counts requests fetches it in one."""
        self.store.expect_whole(self.path)

    def info(self) -> FileInfo | None:
        """What is here, or None if nothing is."""
        try:
            info = self.store.info(self.path)
        except MissingFileError:
            return None
        return info and replace(info, name=self.name)

    def exists(self) -> bool:
        return self.info() is not None

    def children(self) -> list[FileInfo]:
        """The files and folders directly inside, by name. Empty if this is no folder."""
        return sorted(self.store.children(self.path), key=lambda child: child.name)

    @property
    def above_pattern(self) -> Location | None:
        """The folder in which matches are sought, if this may be a pattern."""
        pattern = PATTERN.search(self.path)
        if not (pattern and self.can_list):
            return None
        return self.with_path(posixpath.dirname(self.path[: pattern.start()]))

    def glob(self) -> list[Location]:
        """The places that match this one, taken as a pattern."""
        return [self.with_path(path) for path in self.store.glob(self.path)]

    def files(self) -> Iterator[FileInfo]:
        """Every file below, at any depth. Links to folders are not followed."""
        return self.store.files(self.path)

    def files_after(self, name: str, limit: int) -> list[FileInfo] | None:
        """The first `limit` files below whose names sort after `name`. None where a listing cannot start at a name."""
        return self.store.files_after(self.path, name, limit)

    def write(self, data: bytes, *, sync: bool = True) -> None:
        """Write a whole file. No reader ever sees a part of it. Without `sync`, call a folder's `sync_files` later."""
        traffic.add("bytes", len(data))
        if self.is_local and not sync:
            try:
                local.publish_unsynced(self.path, data)
            except OSError as error:
                raise failures.explain(error, "write", self) from error
        else:
            self.store.write(self.path, data)

    def upload(self, file: Path) -> None:
        """Like `write`, from a local file of any size."""
        traffic.add("bytes", file.stat().st_size)
        self.store.upload(self.path, file)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Write a whole file of any size: fill the local path that this gives, and close it within the block.

        The file takes this place only if the block ends well. For a bucket it is built below TMPDIR.
        """
        if self.is_local:
            with failures.explained("write", self), local.writing(Path(self.path)) as path:
                yield path
                traffic.add("bytes", path.stat().st_size)
            return
        with failures.explained("write, by way of TMPDIR,", self):
            scratch = ScratchFolder()
            try:
                yield scratch.path / "file"
                self.upload(scratch.path / "file")
            finally:
                scratch.remove()

    def remove_attempts(self) -> None:
        """Remove what a killed `writing` of this file left beside it. Only its one writer may call this."""
        if self.is_local:
            with failures.explained("write", self):
                local.remove_attempts(Path(self.path))

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists, atomically. After a lost reply, False may mean our own earlier attempt."""
        return self.store.create(self.path, data)

    def sync_files(self, names: Sequence[str]) -> None:
        """Make files inside this folder survive a power cut."""
        if self.is_local:
            with failures.explained("write", self):
                local.sync_below(self.path, names)

    def copy(self, target: Location) -> None:
        """Copy this file to another place of the same store. Call a folder's `sync_files` later."""
        self.store.copy(self.path, target.path)

    def move(self, target: Location) -> None:
        """Put this file in the place of another of the same store. Call a folder's `sync_files` later."""
        self.store.move(self.path, target.path)

    def remove(self) -> None:
        """Remove one file, if it is there."""
        with contextlib.suppress(MissingFileError):
            self.store.remove(self.path)

    def remove_tree(self) -> None:
        """Remove this file, or this folder with all that it holds, if it is there. It never goes through a link."""
        if self.is_local:
            with failures.explained("remove", self):
                local.remove_tree(self.path)
        else:
            self.for_each((file.name for file in self.files()), lambda name: (self / name).remove())
            self.remove()

    def for_each(self, names: Iterable[str], request: Callable[[str], object]) -> None:
        """Make a small request for each of many files in this store: in turn on a disk, else side by side."""
        names = iter(names)
        if self.is_local:
            for name in names:
                request(name)
            return
        while batch := list(itertools.islice(names, _REQUESTS_QUEUED)):
            in_parallel(request, batch)
