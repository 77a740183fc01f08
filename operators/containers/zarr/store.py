"""The files of a Zarr hierarchy, in a folder or a zip, read in place."""

from __future__ import annotations

import os
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from cachetools import LRUCache

from ...errors import MissingFileError, SourceError, bad_content, bad_source, describe
from ...storage import FileInfo, Location, open_file
from ...storage.range_file import RangeFile
from ...storage.read_ahead import FileFetcher
from ..candidate import Candidate

GROUP_FILES = (".zgroup", "zarr.json")
_ZIP_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED = -1
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_HEADER = _LOCAL_HEADER.size + 2 * 2**16


class File(NamedTuple):
    size: int
    version: str


class ZarrStore(ABC):
    """The files of a hierarchy by their keys."""

    def __init__(self, location: Location, info: FileInfo) -> None:
        self.location = location
        self.info = info

    @staticmethod
    def open(location: Location, info: FileInfo | None = None) -> ZarrStore:
        info = info or location.info()
        if info is None:
            raise MissingFileError(
                f"Cannot read {location}: there is no such file or folder. Check the path.", file=location
            )
        if info.is_folder:
            return _Folder(location, info)
        return _Zip(location, info)

    @abstractmethod
    def files(self) -> dict[str, File]:
        """Every file, by its key. For a folder this costs a listing."""

    @abstractmethod
    def has(self, key: str) -> bool: ...

    @abstractmethod
    def prefetch(self, keys: Iterable[str]) -> None: ...

    @abstractmethod
    def read(self, key: str, limit: int) -> bytes | None:
        """A file, or None if it is absent. One longer than `limit` is refused."""

    @abstractmethod
    def read_part(self, key: str, start: int, stop: int) -> bytes | None:
        """Part of a file. None if it is absent, or can only be read whole."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def has_array(self, path: str) -> bool:
        return self.has(f"{path}/.zarray") or self.has(f"{path}/zarr.json")

    def damage(self, key: str, what: str) -> SourceError:
        return bad_content(self.location, f"{key!r} {what}", "Restore it, or copy the dataset again.")


class _Folder(ZarrStore):
    def __init__(self, location: Location, info: FileInfo) -> None:
        super().__init__(location, info)
        self._fetcher = FileFetcher()

    def files(self) -> dict[str, File]:
        if self.location.is_local:
            return dict(_walk(self.location, "", ()))
        return {file.name: File(file.size, file.version) for file in self.location.files()}

    def has(self, key: str) -> bool:
        return (self.location / key).exists()

    def prefetch(self, keys: Iterable[str]) -> None:
        if not self.location.is_local:
            self._fetcher.start(self.location / key for key in keys)

    def read(self, key: str, limit: int) -> bytes | None:
        file = self.location / key
        try:
            data = file.read(0, limit + 1) if file.is_local else self._fetcher.take(file)
        except MissingFileError:
            return None
        if len(data) > limit:
            raise self.damage(key, f"is longer than the {limit:,} bytes that it can need")
        return data

    def read_part(self, key: str, start: int, stop: int) -> bytes | None:
        try:
            return (self.location / key).read(start, stop)
        except MissingFileError:
            return None

    def close(self) -> None:
        self._fetcher.close()


def _walk(folder: Location, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, File]]:
    """The files below a local folder by their keys. Links are followed, as zarr follows them."""
    real = os.path.realpath(folder.path)
    if real in above:
        raise bad_source(folder, "is a link to a folder that holds it", "Remove the link.")
    for child in folder.children():
        if child.is_folder:
            yield from _walk(folder / child.name, f"{prefix}{child.name}/", (*above, real))
        else:
            yield prefix + child.name, File(child.size, child.version)


class _Member(NamedTuple):
    start: int  # Of its header.
    stop: int  # At or a little after its end.
    stored: int
    size: int
    method: int
    checksum: int


# A zip of one chunk per frame has a directory of many megabytes, too much to fetch for every task.
_directories: LRUCache[tuple[Location, str], dict[str, _Member]] = LRUCache(1)


class _Zip(ZarrStore):
    def __init__(self, location: Location, info: FileInfo) -> None:
        super().__init__(location, info)
        members = _directories.get((location, info.version))
        if members is None:
            members = _directories[location, info.version] = _read_directory(location, info)
        self._members = members
        self._file = open_file(location, info=info)

    def files(self) -> dict[str, File]:
        return {key: File(member.size, f"{member.size}:{member.checksum}") for key, member in self._members.items()}

    def has(self, key: str) -> bool:
        return key in self._members

    def prefetch(self, keys: Iterable[str]) -> None:
        if isinstance(self._file, RangeFile):
            self._file.prefetch(self._members[key][:2] for key in keys if key in self._members)

    def read(self, key: str, limit: int) -> bytes | None:
        member = self._members.get(key)
        if member is None:
            return None
        if member.size > limit or member.stored > 2 * limit:
            raise self.damage(key, f"is longer than the {limit:,} bytes that it can need")
        if member.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise bad_content(self.location, f"{key!r} is encrypted, or neither stored nor deflated", "Unzip it.")
        self.prefetch([key])
        self._file.seek(self._data_start(key, member))
        data = self._file.read(member.stored)
        if member.method == zipfile.ZIP_DEFLATED:
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.size + 1)
            except zlib.error as error:
                raise self.damage(key, f"does not unzip ({error})") from error
        if len(data) != member.size or zlib.crc32(data) != member.checksum:
            raise self.damage(key, "does not match its checksum")
        return data

    def read_part(self, key: str, start: int, stop: int) -> bytes | None:
        member = self._members.get(key)
        if member is None or member.method != zipfile.ZIP_STORED:
            return None
        self._file.seek(self._data_start(key, member) + start)
        return self._file.read(max(0, min(stop, member.stored) - start))

    def _data_start(self, key: str, member: _Member) -> int:
        self._file.seek(member.start)
        header = self._file.read(_LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size or not header.startswith(_ZIP_SIGNATURE):
            raise self.damage(key, "is not where the zip's directory says")
        return member.start + len(header) + int(sum(_LOCAL_HEADER.unpack(header)[1:]))

    def close(self) -> None:
        self._file.close()


def _read_directory(location: Location, info: FileInfo) -> dict[str, _Member]:
    """A zip's members, named from its Zarr group: the root, or the one top folder of a zipped directory."""
    try:
        with open_file(location, 2**16, info) as file, zipfile.ZipFile(file) as archive:
            items = sorted(archive.infolist(), key=lambda item: item.header_offset)
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
        raise bad_source(
            location, f"is not a readable zip file ({describe(error)})", "If it is cut short, copy it again."
        ) from error
    tops = {item.filename.rpartition("/")[0] for item in items if item.filename.endswith(GROUP_FILES)}
    tops = {top for top in tops if "/" not in top and top != "__MACOSX"}
    prefix = ""
    if len(tops) == 1 and "" not in tops:
        prefix = f"{min(tops)}/"
    members: dict[str, _Member] = {}
    stop = info.size
    while items:  # Backwards, which frees each item and lets the last of two namesakes win.
        item = items.pop()
        if item.filename.startswith(prefix) and not item.is_dir():
            start, method = item.header_offset, item.compress_type
            if item.flag_bits & 1:
                method = _ENCRYPTED
            stop = min(stop, start + _LONGEST_HEADER + item.compress_size)
            member = _Member(start, stop, item.compress_size, item.file_size, method, item.CRC)
            members.setdefault(item.filename.removeprefix(prefix), member)
        stop = item.header_offset
    return members


def look_inside(candidate: Candidate) -> ZarrStore | None:
    """The candidate as a Zarr group, or None if it is something else. All formats share one opening."""
    return candidate.shared(_open_candidate)


def _open_candidate(candidate: Candidate) -> ZarrStore | None:
    names = candidate.children.keys()
    if candidate.head.startswith(_ZIP_SIGNATURE) or names & set(GROUP_FILES):
        return candidate.resources.enter_context(ZarrStore.open(candidate.location, candidate.info))
    return None
