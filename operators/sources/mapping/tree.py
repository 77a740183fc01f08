"""Finding files below a source by pattern. Only the folders that a pattern leads through are listed."""

from __future__ import annotations

import glob
import posixpath
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TypeVar

from ...containers.documents import natural_order
from ...errors import bad_source
from ...model.schema import MAX_NESTING
from ...storage import FileInfo, Location
from ...storage.location import in_parallel

T = TypeVar("T")
U = TypeVar("U")


class FileTree:
    """The files below a folder, each named by its path there. A folder is listed once."""

    def __init__(self, root: Location, listed: ChainMap[str, Mapping[str, FileInfo]] | None = None) -> None:
        self.root = root
        self._listed = listed or ChainMap()

    def branch(self) -> FileTree:
        """A tree that knows what this one does, and takes what it lists along when it goes."""
        return FileTree(self.root, self._listed.new_child())

    def each(self, look: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Look at many places: in turn on a disk, else side by side."""
        if self.root.is_local:
            return [look(item) for item in items]
        return in_parallel(look, items)

    def children(self, folder: str) -> Mapping[str, FileInfo]:
        """By their own names, in natural order."""
        if folder not in self._listed:
            found = sorted((self.root / folder).children(), key=lambda child: natural_order(child.name))
            self._listed[folder] = {each.name: replace(each, name=posixpath.join(folder, each.name)) for each in found}
        return self._listed[folder]

    def glob(self, pattern: str, folder: str = "") -> list[FileInfo]:
        """What matches below a folder, in natural order. `**` is any depth, and a star takes no hidden name."""
        found = [FileInfo(folder, True)]
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        for number, part in enumerate(parts, 1):
            folders = [each.name for each in found if each.is_folder]
            if part == "**":
                found = self._descend(folders)
            elif part == ".." or (number < len(parts) and not glob.has_magic(part)):
                found = [FileInfo(self._inside(name, part), True) for name in folders]
            elif glob.has_magic(part):
                listings = self.each(self.children, folders)
                found = [info for listing in listings for name, info in listing.items() if _matches(name, part)]
            else:
                found = list(filter(None, self.each(self._info, [posixpath.join(name, part) for name in folders])))
        if "**" in parts:
            return sorted({each.name: each for each in found}.values(), key=lambda each: _path_order(each.name))
        return found

    def _inside(self, folder: str, part: str) -> str:
        return (self.root / posixpath.join(folder, part)).relative_to(self.root) or ""

    def _info(self, path: str) -> FileInfo | None:
        folder, name = posixpath.split(path)
        if folder in self._listed:
            return self._listed[folder].get(name)
        info = (self.root / path).info()
        return info and replace(info, name=path)

    def _descend(self, folders: list[str]) -> list[FileInfo]:
        found: list[str] = []
        for _ in range(MAX_NESTING):
            found += folders
            listed = [child for listing in self.each(self.children, folders) for child in listing.items()]
            folders = [info.name for name, info in listed if info.is_folder and _matches(name, "*")]
            if not folders:
                return [FileInfo(name, True) for name in found]
        raise bad_source(
            self.root / folders[0], f"lies over {MAX_NESTING} folders deep", "A link may lead in a circle."
        )


def _matches(name: str, pattern: str) -> bool:
    is_hidden = name.startswith(".") or name == "__MACOSX"
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not is_hidden)


def _path_order(path: str) -> list[object]:
    return [natural_order(part) for part in path.split("/")]
