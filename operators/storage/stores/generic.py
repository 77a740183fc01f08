"""Any store that fsspec has a class for."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ...errors import MissingFileError, UsageError
from ..store import FileInfo, Store

T = TypeVar("T")

UNCACHED = {"use_listings_cache": False, "skip_instance_cache": True}


class FsspecStore(Store):
    """It can be read and written, but cannot be the home of a corpus."""

    @cached_property
    def filesystem(self) -> Any:
        import fsspec

        try:
            return fsspec.filesystem(self.scheme, **{**UNCACHED, **self.options})
        except (ImportError, ValueError, TypeError) as error:
            raise unusable(self.scheme, error) from error

    def address(self, path: str) -> str:
        return f"{self.scheme}://{path}"

    def ask(self, action: str, path: str, call: Callable[[Any, str], T]) -> T:
        filesystem = self.filesystem
        return self.request(action, path, lambda: call(filesystem, self.address(path)))

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        import fsspec

        options: dict[str, Any] = {}
        if start or stop is not None:
            options = {"start": start, "end": stop}
        if type(self.filesystem).cat_file is fsspec.AbstractFileSystem.cat_file and not self.filesystem.async_impl:
            options["cache_type"] = "none"  # It opens a buffered file, which would read far ahead.
        data: bytes = self.ask("read", path, lambda fs, address: fs.cat_file(address, **options))
        return data

    def info(self, path: str) -> FileInfo | None:
        return self.file_info("", self.ask("look at", path, lambda fs, address: fs.info(address)))

    def children(self, path: str) -> list[FileInfo]:
        return [self.file_info(name, details) for name, details in self.listing(path).items()]

    def listing(self, path: str) -> dict[str, Mapping[str, Any]]:
        try:
            listing = self.ask("list", path, lambda fs, address: fs.ls(address, detail=True))
        except MissingFileError:
            return {}
        inside = self.filesystem._strip_protocol(self.address(path)).rstrip("/") + "/"
        found = {}
        for details in listing:
            name = self.child_name(details["name"].removeprefix(inside).rstrip("/"))
            if details["name"].startswith(inside) and name not in ("", ".", "..") and "/" not in name:
                found[name] = details
        return found

    def child_name(self, listed: str) -> str:
        return listed

    def glob(self, pattern: str) -> list[str]:
        return [path.rstrip("/") for path in self.ask("search", pattern, lambda fs, address: fs.glob(address))]

    def file_info(self, name: str, details: Mapping[str, Any]) -> FileInfo:
        return file_info(name, details)

    def write(self, path: str, data: bytes) -> None:
        self.ask("write", path, lambda fs, address: fs.pipe_file(address, data))

    def upload(self, path: str, file: Path) -> None:
        self.ask("write", path, lambda fs, address: fs.put_file(str(file), address))

    def copy(self, path: str, target: str) -> None:
        self.ask("copy", path, lambda fs, address: fs.cp_file(address, self.address(target)))

    def remove(self, path: str) -> None:
        self.ask("remove", path, lambda fs, address: fs.rm_file(address))


def file_info(name: str, details: Mapping[str, Any]) -> FileInfo:
    """From what fsspec says of a file. Versions are stored, so their form must stay."""
    stamp = next((details[key] for key in ("mtime", "LastModified", "last_modified") if details.get(key)), 0)
    if isinstance(stamp, datetime.datetime):
        stamp = stamp.timestamp()
    modified = float(stamp)
    size = int(details.get("size") or 0)
    tag = next((details[key] for key in ("ETag", "etag", "blob_id", "Last-Modified") if details.get(key)), modified)
    is_folder = details.get("type") == "directory" or details.get("mimetype") == "text/html"  # A listing.
    return FileInfo(name, is_folder, size, f"{size}:{tag}".replace('"', ""), modified)


def unusable(scheme: str, error: Exception) -> UsageError:
    return UsageError(f"Cannot use {scheme}:// addresses: {error}. Check the scheme and the storage options.")
