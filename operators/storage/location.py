"""A file or folder, wherever it is."""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import datetime
import email.utils
import itertools
import os
import posixpath
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from ..errors import MissingFileError, SourceError, StorageError, UsageError
from ..options import Place, StorageOptions
from ..shutdown import can_start_threads
from . import failures, local, traffic
from .ranges import GAP_BYTES, ByteSpan, merge
from .scratch import ScratchFolder

T = TypeVar("T")
U = TypeVar("U")

PARALLEL_REQUESTS = 16
_REQUESTS_QUEUED = 1000
_UPLOAD_PART_BYTES = 16 * 2**20
_LARGEST_MERGED_BYTES = 8 * 2**20
# Other fsspec back ends look first and write after, so two writers can both win.
_ATOMIC_SCHEMES = ("file", "s3", "gs", "gcs", "abfs", "az")
_FRESH_DATE_SECONDS = 10
_WEB_SCHEMES = ("http", "https")

_filesystems: dict[tuple[int, str, str], Any] = {}
_have_answered: set[int] = set()
_dates: dict[int, tuple[str, float]] = {}  # By filesystem: the date in its last listing, and when that came.


def in_parallel(request: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Make requests side by side, to hide a store's latency."""
    items = list(items)
    if len(items) <= 1 or not can_start_threads():
        return [request(item) for item in items]
    context = contextvars.copy_context()  # It holds the caller's patience.
    with ThreadPoolExecutor(min(len(items), PARALLEL_REQUESTS)) as pool:
        return list(pool.map(lambda item: context.copy().run(request, item), items))


@dataclass(frozen=True)
class FileInfo:
    name: str  # Relative to the folder that was listed.
    is_folder: bool
    size: int = 0
    version: str = ""  # Changes when the content does.
    modified: float = 0.0  # Seconds since 1970, by the store's clock.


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
            scheme, path = "file", text
        elif scheme == "file" and not os.path.exists(path):
            path = unquote(path)  # As `Path.as_uri` and file managers write it.
        if scheme == "file":
            return cls("file", os.path.abspath(os.path.expanduser(path)))
        if scheme.lower() in ("s3", "s3a"):
            scheme = "s3"
        return cls(scheme, path.rstrip("/"), dict(options or {}))

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        return failures.without_secrets(self.url)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def url(self) -> str:
        """The address with any secret in it. Use `str` for messages and records."""
        return f"{self.scheme}://{self.path}"

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def endpoint(self) -> str | None:
        """The server of an S3 bucket, without secrets, wherever it was configured. Two servers may share a URL."""
        if self.scheme != "s3":
            return None
        filesystem = self.filesystem
        url = urlsplit(failures.retrying(lambda: filesystem.s3.meta.endpoint_url, "reach", self, False))
        server = url.netloc.rpartition("@")[2].lower().removesuffix(":80").removesuffix(":443")
        if server.startswith("s3") and server.endswith(".amazonaws.com"):
            return "s3.amazonaws.com"  # Its regions share one set of bucket names.
        return f"{server}{url.path.rstrip('/')}"

    @property
    def name(self) -> str:
        return self._unquoted(posixpath.basename(str(self)))

    def _unquoted(self, path: str) -> str:
        if self.scheme in _WEB_SCHEMES:
            return unquote(path)
        return path

    @property
    def parent(self) -> Location:
        return Location(self.scheme, posixpath.dirname(self.path) or self.path, self.options)

    def relative_to(self, folder: Location) -> str | None:
        """The path below `folder`, if this lies inside it."""
        below = str(self).removeprefix(str(folder).rstrip("/") + "/")
        if below == str(self):
            return None
        return self._unquoted(below)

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
        if self.scheme in _WEB_SCHEMES:
            inner = quote(inner)
        return Location(self.scheme, posixpath.join(self.path, inner), self.options)

    @property
    def filesystem(self) -> Any:
        key = (os.getpid(), self.scheme, repr((sorted(self.options.items()), _client_environment())))
        if key not in _filesystems:
            import fsspec

            options = {"use_listings_cache": False, "skip_instance_cache": True, **self.options}
            if self.scheme == "s3":
                pool = {"max_pool_connections": 2 * PARALLEL_REQUESTS, "retries": {"total_max_attempts": 1}}
                # Ranged parts of one read are not retried when cut short, so a read is one request.
                options = {"max_concurrency": 1, **options, "config_kwargs": pool | options.get("config_kwargs", {})}
            try:
                _filesystems[key] = fsspec.filesystem(self.scheme, **options)
            except (ImportError, ValueError, TypeError) as error:
                raise UsageError(f"Cannot use {self}: {error}. Check the scheme and the storage options.") from error
            if self.scheme == "s3":
                _filesystems[key].retries = 1  # One layer of retries, ours, keeps the patience predictable.
        return _filesystems[key]

    def _request(self, action: str, call: Callable[[Any, str], T]) -> T:
        filesystem = self.filesystem
        path = self.url
        if self.is_local:
            path = self.path
        result = failures.retrying(lambda: call(filesystem, path), action, self, id(filesystem) in _have_answered)
        _have_answered.add(id(filesystem))
        return result

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Bytes `start:stop`, fewer if the file ends first."""
        if stop is not None and stop <= start:
            return b""
        if self.is_local:
            try:
                return local.read(self.path, start, stop)
            except OSError as error:
                raise failures.explain(error, "read", self) from error
        span: dict[str, int | None] = {}
        if start or stop is not None:
            span = {"start": start, "end": stop}
        data: bytes = self._request("read", lambda fs, path: fs.cat_file(path, **span))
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

    def info(self) -> FileInfo | None:
        """What is here, or None if nothing is."""
        try:
            details = self._request("look at", lambda fs, path: fs.info(path))
        except MissingFileError:
            return None
        return self._file_info(self.name, details)

    def exists(self) -> bool:
        return self.info() is not None

    def children(self) -> list[FileInfo]:
        """The files and folders directly inside, by name. Empty if this is no folder."""
        try:
            listing = self._request("list", lambda fs, path: fs.ls(path, detail=True))
        except MissingFileError:
            return []
        inside = self.filesystem._strip_protocol(self.url).rstrip("/") + "/"
        found = {}
        for details in listing:
            name = details["name"].removeprefix(inside).rstrip("/")
            if self.scheme in _WEB_SCHEMES:
                name = unquote(name.partition("?")[0].partition("#")[0])
            if details["name"].startswith(inside) and name not in ("", ".", "..") and "/" not in name:
                found[name] = self._file_info(name, details)
        if self.scheme in _WEB_SCHEMES:  # A page of links gives no sizes, and may link to what is not there.
            return [info for info in in_parallel(lambda name: (self / name).info(), sorted(found)) if info]
        return [found[name] for name in sorted(found)]

    def glob(self) -> list[Location]:
        """The places that match this one, taken as a pattern."""
        paths = self._request("search", lambda fs, path: fs.glob(path))
        return [Location(self.scheme, path.rstrip("/"), self.options) for path in paths]

    def files(self) -> Iterator[FileInfo]:
        """Every file below, at any depth. Links to folders are not followed."""
        if self.scheme == "s3":
            page = self.files_after("", 1000)
            while page:
                yield from page
                if len(page) < 1000:
                    break
                page = self.files_after(page[-1].name, 1000)
            return
        for child in self.children():
            if not child.is_folder:
                yield child
            elif not (self.is_local and os.path.islink((self / child.name).path)):
                for file in (self / child.name).files():
                    yield FileInfo(f"{child.name}/{file.name}", False, file.size, file.version, file.modified)

    def files_after(self, name: str, limit: int) -> list[FileInfo]:
        """The first `limit` files below an S3 prefix whose names sort after `name`."""
        bucket, _, prefix = (self.path + "/").partition("/")
        query = {"Bucket": bucket, "Prefix": prefix}
        if prefix + name:
            query["StartAfter"] = prefix + name
        found: list[FileInfo] = []
        while len(found) < limit:
            reply = self._request("list", lambda fs, _: fs.call_s3("list_objects_v2", MaxKeys=limit, **query))
            _dates[id(self.filesystem)] = reply["ResponseMetadata"]["HTTPHeaders"].get("date", ""), time.monotonic()
            found += [
                self._file_info(item["Key"].removeprefix(prefix), {"size": item["Size"], **item})
                for item in reply.get("Contents", ())
                if not item["Key"].endswith("/")
            ]
            if not reply.get("IsTruncated"):
                break
            query["ContinuationToken"] = reply["NextContinuationToken"]
        return found[:limit]

    def server_time(self) -> float | None:
        """An S3 server's time in seconds since 1970, if it tells it. Just after a listing, this costs no request."""
        key = id(self.filesystem)
        if key not in _dates or time.monotonic() - _dates[key][1] > _FRESH_DATE_SECONDS:
            self.files_after("", 1)
        date, received = _dates[key]
        if not date:
            return None
        return email.utils.parsedate_to_datetime(date).timestamp() + time.monotonic() - received

    def _file_info(self, name: str, details: Mapping[str, Any]) -> FileInfo:
        if details.get("islink") and os.path.exists(details["name"]):
            details = self.filesystem.info(os.path.realpath(details["name"]))
        stamp = next((details[key] for key in ("mtime", "LastModified", "last_modified") if details.get(key)), 0)
        if isinstance(stamp, datetime.datetime):
            stamp = stamp.timestamp()
        modified = float(stamp)
        size = int(details.get("size") or 0)
        tag = next((details[key] for key in ("ETag", "etag", "blob_id", "Last-Modified") if details.get(key)), modified)
        is_folder = details.get("type") == "directory" or details.get("mimetype") == "text/html"  # A listing.
        return FileInfo(name, is_folder, size, f"{size}:{tag}".replace('"', ""), modified)

    def write(self, data: bytes, *, sync: bool = True) -> None:
        """Write a whole file. No reader ever sees a part of it. Without `sync`, call a folder's `sync_files` later."""
        traffic.add("bytes", len(data))
        if self.is_local and not sync:
            try:
                local.publish_unsynced(self.path, data)
            except OSError as error:
                raise failures.explain(error, "write", self) from error
        elif self.is_local:
            self._request("write", lambda _, path: local.publish(Path(path), lambda file: file.write_bytes(data)))
        else:
            self._request("write", lambda fs, path: fs.pipe_file(path, data))

    def upload(self, file: Path) -> None:
        """Like `write`, from a local file of any size."""
        traffic.add("bytes", file.stat().st_size)
        if self.is_local:
            self._request("write", lambda _, path: local.publish(Path(path), lambda to: shutil.copyfile(file, to)))
            return
        part = max(_UPLOAD_PART_BYTES, file.stat().st_size // 9000)  # S3 takes at most 10,000 parts.
        parts = {}
        if self.scheme == "s3":
            parts = {"chunksize": part, "max_concurrency": 4}
        self._request("write", lambda fs, path: fs.put_file(str(file), path, **parts))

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
            self._request("write", lambda _, path: local.remove_attempts(Path(path)))

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists, atomically. After a lost reply, False may mean our own earlier attempt."""
        if self.scheme not in _ATOMIC_SCHEMES:
            reason = "commits need a store that creates a file only if it is absent"
            message = f"Cannot write a corpus at {self}: {reason}. Use one of {', '.join(_ATOMIC_SCHEMES)}."
            raise StorageError(message, file=self, reason=reason)

        def attempt(filesystem: Any, path: str) -> bool:
            try:
                if self.is_local:
                    local.publish(Path(path), lambda file: file.write_bytes(data), exclusive=True)
                else:
                    filesystem.pipe_file(path, data, mode="create")
            except OSError as error:
                if failures.already_exists(error):
                    return False
                raise
            return True

        return self._request("write", attempt)

    def sync_files(self, names: Sequence[str]) -> None:
        """Make files inside this folder survive a power cut."""
        if self.is_local:
            self._request("write", lambda _, path: local.sync_below(path, names))

    def copy(self, target: Location) -> None:
        """Copy this file to another place of the same store. Call a folder's `sync_files` later."""
        if self.is_local:
            self._request("write", lambda _, path: local.copy_unsynced(path, target.path))
        else:
            self._request("copy", lambda fs, path: fs.cp_file(path, target.url))

    def move(self, target: Location) -> None:
        """Put this file in the place of another of the same store. Call a folder's `sync_files` later."""
        if self.is_local:
            self._request("move", lambda _, path: local.move_unsynced(path, target.path))
        else:
            self.copy(target)
            self.remove()

    def remove(self) -> None:
        """Remove one file, if it is there."""
        with contextlib.suppress(MissingFileError):
            self._request("remove", lambda fs, path: fs.rm_file(path))

    def remove_tree(self) -> None:
        """Remove this file, or this folder with all that it holds, if it is there. It never goes through a link."""
        if self.is_local:
            self._request("remove", lambda _, path: local.remove_tree(path))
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


def _client_environment() -> list[tuple[str, str]]:
    """A client reads these once, so a change needs a new client."""
    names = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE", "ENDPOINT_URL", "ENDPOINT_URL_S3")
    return [(name, os.environ.get(f"AWS_{name}", "")) for name in names]
