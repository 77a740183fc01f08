"""Packing a folder's files into a zip, without compressing them again."""

import zipfile
from collections.abc import Iterable

from ..errors import MissingFileError, file_error
from .location import Location, in_parallel

_BYTES_AT_ONCE = 64 * 2**20
_FILES_AT_ONCE = 64


def pack_zip(folder: Location, files: Iterable[tuple[str, int]], target: Location) -> None:
    """`files` has each name with roughly its size, which decides how many are fetched at once."""
    target.remove_attempts()
    with target.writing() as path, zipfile.ZipFile(path, "w") as archive:
        waiting: list[str] = []
        waiting_bytes = 0
        for name, size in files:
            if waiting_bytes + size > _BYTES_AT_ONCE or len(waiting) == _FILES_AT_ONCE:
                _add_small(archive, folder, waiting)
                waiting, waiting_bytes = [], 0
            if size > _BYTES_AT_ONCE:
                _add_large(archive, folder, name)
            else:
                waiting.append(name)
                waiting_bytes += size
        _add_small(archive, folder, waiting)


def _add_small(archive: zipfile.ZipFile, folder: Location, names: list[str]) -> None:
    for name, data in zip(names, in_parallel(lambda name: (folder / name).read(), names), strict=True):
        archive.writestr(zipfile.ZipInfo(name), data)


def _add_large(archive: zipfile.ZipFile, folder: Location, name: str) -> None:
    file = folder / name
    info = file.info()
    if info is None:
        advice = "Run again while nothing else writes there."
        raise file_error(MissingFileError, file, "vanished before it was packed", advice)
    with archive.open(name, "w", force_zip64=info.size > zipfile.ZIP64_LIMIT // 2) as member:
        for start in range(0, info.size, _BYTES_AT_ONCE):
            member.write(file.read(start, start + _BYTES_AT_ONCE))
