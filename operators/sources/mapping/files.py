"""From a mapping's `FILE:FIELD` to the fields of one match's files."""

from __future__ import annotations

import difflib
import glob
import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from ...containers.account import Account
from ...containers.documents import natural_order
from ...containers.fields.file import PICKLE_SUFFIXES, FieldFile
from ...containers.fields.kinds import (
    KINDS,
    PICTURE_SUFFIXES,
    ZARR_DOCUMENTS,
    open_fields,
    open_series,
)
from ...containers.listing import fingerprint
from ...containers.tables import suffix_of
from ...errors import SourceError, bad_content
from ...model.subscripts import Subscript
from ...storage import FileInfo
from .tree import FileTree

_FILE_AND_FIELD = re.compile(r"(|.*?\.\w{1,8}|[^:\s]+/?):(?! )(.*)", re.DOTALL)
_TOPIC_WITH_SUBSCRIPT = re.compile(r"/[\w/.]+\[[\d:, -]+\]")
_NAMES_SHOWN = 12


class Reference(NamedTuple):
    """A mapping's `FILE:FIELD`. Either may be empty."""

    file: str
    field: str

    @classmethod
    def parse(cls, text: str) -> Reference:
        match = _FILE_AND_FIELD.fullmatch(text)
        if match:
            return cls(match[1], match[2])
        file, colon, field = text.partition(": ")  # Only after a known suffix, since plain words have colons too.
        if colon and " " not in file and suffix_of(file) in KINDS:
            return cls(file, field.strip())
        return cls(text, "")


def names_a_file(text: str) -> bool:
    """Whether text is surely a reference to a file, rather than a topic or plain words."""
    if _TOPIC_WITH_SUBSCRIPT.fullmatch(text):
        return False
    is_known = suffix_of(text) in (*KINDS, *PICTURE_SUFFIXES, *PICKLE_SUFFIXES)
    return is_known or text.endswith(("/", "/*")) or Reference.parse(text).file != text


class MissingPart(SourceError):
    """A file or field that the mapping names is not there."""


class BoundField(NamedTuple):
    """A field of an open file."""

    file: FieldFile
    name: str
    label: str  # As a mapping would name it.
    elements: Subscript | None = None  # Of each row.

    @property
    def length(self) -> int | None:
        return self.file.count(self.name)


class MatchFiles:
    """The files of one folder or file that `episodes` matched, each opened once."""

    def __init__(self, tree: FileTree, match: FileInfo, account: Account) -> None:
        self.tree, self.match, self.account = tree.branch(), match, account
        self.location = tree.root / match.name
        self.folder = match.name
        if not match.is_folder:
            self.folder = posixpath.dirname(match.name)
        self.opened: dict[str, FieldFile] = {}
        self._resources = ExitStack()

    def close(self) -> None:
        self._resources.close()

    def filled(self, text: str, *, as_pattern: bool = False) -> str:
        """Text with the match's `{name}`, less a file's suffix, and the name of its `{parent}` folder."""
        name = self.location.name
        if not self.match.is_folder:
            name = posixpath.splitext(name)[0]
        for key, value in {"{name}": name, "{parent}": self.location.parent.name}.items():
            if as_pattern:
                value = glob.escape(value)
            text = text.replace(key, value)
        return text

    def find(self, pattern: str) -> list[FileInfo]:
        """The files that a FILE names. A folder that is no Zarr hierarchy stands for its pictures."""
        found = [self.match]
        if pattern:
            found = self.tree.glob(self.filled(pattern, as_pattern=True), "" if pattern[0] == "/" else self.folder)
        if len(found) == 1 and found[0].is_folder:
            inside = self.tree.children(found[0].name)
            if not inside.keys() & set(ZARR_DOCUMENTS):
                found = self.tree.glob("*", found[0].name)
                return [each for each in found if suffix_of(each.name) in PICTURE_SUFFIXES]
        return found

    def state(self, patterns: Iterable[str]) -> tuple[str, int] | None:
        """The version and size of these files. None if there is none of them."""
        files = {each.name: each for pattern in patterns for each in self.find(pattern)}
        for folder in [each.name for each in files.values() if each.is_folder]:
            del files[folder]
            files |= {f"{folder}/{each.name}": each for each in (self.tree.root / folder).files()}
        if not files:
            return None
        versions = sorted((name, each.version) for name, each in files.items())
        return fingerprint(versions), sum(each.size for each in files.values())

    def open(self, pattern: str) -> FieldFile:
        if pattern not in self.opened:
            self.adopt(pattern, self._open(pattern))
        return self.opened[pattern]

    def adopt(self, pattern: str, file: FieldFile) -> None:
        """Let a FILE stand for a file that was opened otherwise."""
        self._resources.enter_context(file.resources)
        self.opened[pattern] = file

    def _open(self, pattern: str) -> FieldFile:
        found = self.find(pattern)
        if not found:
            raise self.no_file(pattern)
        if len(found) == 1 and suffix_of(found[0].name) not in PICTURE_SUFFIXES:
            location = self.tree.root / found[0].name
            return open_fields(location, replace(found[0], name=location.name), self.account)
        series = open_series(self.tree.root, found, self.account)
        missing = series.missing_number()
        if missing is not None:
            self.account.warn(f"In {self.location}, the files {pattern!r} skip the number {missing}. One may be lost.")
        return series

    def no_file(self, pattern: str) -> MissingPart:
        if not pattern:
            reason = "is a folder, so each field needs its file before the colon"
            return MissingPart(f"{self.location} {reason}, as in data.npz:actions.", file=self.location, reason=reason)
        near = [each.name for depth in ("*", "*/*") for each in self.tree.glob(depth, self.folder)[:1000]]
        names = [posixpath.relpath(name, self.folder or ".") for name in near]
        names = [re.sub(r"\d+(?=\.\w+$)", "*", name) if "*" in pattern else name for name in names]
        place, wanted = self.tree.root / self.folder, self.filled(pattern)
        reason = f"has no file {wanted!r}"
        if not self.match.is_folder and not names_a_file(pattern):
            advice = f"A field of {self.location.name} has a colon before it, as in {':' + pattern!r}."
            return MissingPart(f"{place} {reason}. {advice}", file=place, reason=reason)
        return MissingPart(f"{place} {reason}. {suggestion(wanted, names)}", file=place, reason=reason)

    def fields(self, text: str, group: str = "") -> dict[str, list[BoundField]]:
        """What a reference names: under "" the fields to join, or for a group each member under its path in it."""
        pattern, wanted = Reference.parse(text)
        file = self.open(pattern)
        if pattern:
            group = ""
        names = file.names(inner_path(group, wanted))
        if not names:
            parts = [part.strip() for part in wanted.split(",")]
            return {"": [each for part in parts for each in self._matching(file, pattern, group, part)]}
        path = inner_path(group, wanted)
        if path in names:
            return {"": [BoundField(file, path, label(pattern, group, path))]}
        return {
            name.removeprefix(path).lstrip("/"): [BoundField(file, name, label(pattern, group, name))] for name in names
        }

    def field(self, text: str, group: str = "") -> BoundField:
        """A reference that must name one field."""
        found = self.fields(text, group)
        if len(found.get("", ())) != 1:
            file = self.open(Reference.parse(text).file)
            names = [each.label for fields in found.values() for each in fields]
            raise bad_content(file.location, f"{text!r} names {len(names)} fields; expected one", _listing(names))
        return found[""][0]

    def _matching(self, file: FieldFile, pattern: str, group: str, wanted: str) -> list[BoundField]:
        for path in (inner_path(group, wanted), inner_path(group, wanted.replace(".", "/"))):
            if path in file.names(path):
                return [BoundField(file, path, label(pattern, group, path))]
        subscript = Subscript.parse(wanted)
        if subscript.ranges:
            return [each._replace(elements=subscript) for each in self._matching(file, pattern, group, subscript.name)]
        names = file.choices(group)
        matched = [
            name for name in names if fnmatchcase(name, inner_path(glob.escape(group), wanted)) and "@" not in name
        ]
        if not matched:
            if names == [""]:
                file.count("")  # A dict in an `.npy` file is a pickle, and this says so.
            own = [label("", group, name) for name in names]
            own += [name.rpartition("/")[0] for name in own if "/" in name]
            place, reason = file.location, f"has no field {wanted!r}"
            raise MissingPart(f"{place} {reason}. {suggestion(wanted, own)}", file=place, reason=reason)
        return [BoundField(file, name, label(pattern, group, name)) for name in in_joining_order(matched)]


def in_joining_order(names: list[str]) -> list[str]:
    """Names that differ only in their numbers go by those, since HDF5 lists j10 before j2. Others keep their order."""
    if len({re.sub(r"\d+", "", name) for name in names}) == 1:
        return sorted(names, key=natural_order)
    return names


def inner_path(group: str, field: str) -> str:
    """A field's path in its file. One that starts with a slash lies outside the episode's group."""
    if field.startswith("/"):
        return field.strip("/")
    if field.startswith("@"):
        return group + field
    return f"{group}/{field}".strip("/")


def label(pattern: str, group: str, name: str) -> str:
    """A field's name in the receipt, which is the same for every episode."""
    inside = name.removeprefix(group).lstrip("/")
    return ":".join(filter(None, [pattern, inside])) or "the file"


def suggestion(wanted: str, names: Sequence[str]) -> str:
    """For a message about a name that is not there: the nearest real one, and some of the others."""
    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(wanted.lower(), by_lower_case, n=1, cutoff=0)
    if not nearest:
        return "It holds nothing."
    return f"Did you mean {by_lower_case[nearest[0]]!r}? {_listing(list(dict.fromkeys(names)))}"


def _listing(names: Sequence[str]) -> str:
    more = ""
    if len(names) > _NAMES_SHOWN:
        more = f" and {len(names) - _NAMES_SHOWN:,} more, which `rollmill scan` lists"
    return f"It has {', '.join(names[:_NAMES_SHOWN])}{more}."
