"""A disk of this machine, or one that is mounted on it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...options import StorageOptions
from .. import failures, local
from ..store import FileInfo
from .generic import FsspecStore, file_info


class DiskStore(FsspecStore):
    """Files appear whole, and survive a power cut."""

    can_create = True

    @classmethod
    def shared(cls, scheme: str, path: str, options: StorageOptions) -> DiskStore:
        return _only_one()

    @classmethod
    def parse(cls, scheme: str, path: str) -> tuple[str, str]:
        if not os.path.exists(path):
            path = unquote(path)  # As `Path.as_uri` and file managers write it.
        return "file", local.absolute(path)

    @classmethod
    def shown(cls, scheme: str, path: str) -> str:
        return path

    def address(self, path: str) -> str:
        return path

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        try:
            return local.read(path, start, stop)
        except OSError as error:
            raise failures.explain(error, "read", path) from error

    def access(self, path: str) -> str:
        return "none are needed on a disk"

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def file_info(self, name: str, details: Mapping[str, Any]) -> FileInfo:
        if details.get("islink") and os.path.exists(details["name"]):
            details = self.filesystem.info(os.path.realpath(details["name"]))
        return file_info(name, details)

    def time(self, path: str) -> float:
        with failures.explained("write", path):
            local.make_folder(Path(path))
            try:
                with tempfile.TemporaryFile(dir=path, prefix=".") as file:
                    return os.fstat(file.fileno()).st_mtime
            except OSError:  # A full disk may have no room even for an empty file.
                os.utime(path)
                return os.stat(path).st_mtime

    def write(self, path: str, data: bytes) -> None:
        self._publish(path, lambda file: file.write_bytes(data))

    def upload(self, path: str, file: Path) -> None:
        self._publish(path, lambda temporary: shutil.copyfile(file, temporary))

    def _publish(self, path: str, fill: Callable[[Path], object]) -> None:
        self.request("write", path, lambda: local.publish(Path(path), fill))

    def create(self, path: str, data: bytes) -> bool:
        def publish() -> None:
            local.publish(Path(path), lambda file: file.write_bytes(data), exclusive=True)

        return self.request("write", path, lambda: failures.unless_it_exists(publish))

    def copy(self, path: str, target: str) -> None:
        self.request("write", path, lambda: local.copy_unsynced(path, target))

    def move(self, path: str, target: str) -> None:
        self.request("move", path, lambda: local.move_unsynced(path, target))


@cache
def _only_one() -> DiskStore:
    return DiskStore("file", {})
