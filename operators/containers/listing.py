"""Finding the files that a source names, and telling when they have changed."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import replace

import xxhash

from ..storage import FileInfo, Location
from ..storage.location import in_parallel


def fingerprint(*facts: object) -> str:
    """An `Entry.version` from plain values, such as the versions of files."""
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())


def find_files(root: Location, paths: Sequence[str]) -> list[FileInfo | None]:
    """Each file below `root`, named by its path there, or None. A folder is listed once, however many it holds."""
    located = {path: root / path for path in paths}
    found: dict[str, FileInfo | None] = {}
    if not root.can_list:
        found = dict(zip(located, in_parallel(Location.info, located.values()), strict=True))
    else:
        folders = list({location.parent for location in located.values()})
        if root.is_local:
            listings = [folder.children() for folder in folders]
        else:
            listings = in_parallel(Location.children, folders)
        listed = {
            posixpath.join(folder.path, child.name): child
            for folder, children in zip(folders, listings, strict=True)
            for child in children
        }
        found = {path: listed.get(location.path) for path, location in located.items()}
    files = {path: replace(file, name=path) for path, file in found.items() if file and not file.is_folder}
    return [files.get(path) for path in paths]
