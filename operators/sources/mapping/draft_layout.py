"""Guessing from the names of a source's files where its episodes are."""

from __future__ import annotations

import glob
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from ...containers.account import Account
from ...containers.documents import natural_order
from ...containers.fields.file import PICKLE_SUFFIXES, FieldFile, pickle_refusal
from ...containers.fields.kinds import KINDS, PICTURE_SUFFIXES, VIDEO_SUFFIXES, ZARR_DOCUMENTS
from ...containers.fields.tabular import CsvFields, JsonFields, ParquetFields
from ...containers.tables import suffix_of
from ...errors import SourceError, bad_source
from ...model.columns import as_column
from ...storage import FileInfo, Location
from .files import MatchFiles
from .tree import FileTree
from .usual_names import REWARDS, first_named, is_action

_MOST_FILES = 100_000
_KINDS_TRIED = 20
_WIDEST_ACTION = 64
_SHORTEST_SERIES = 4  # Fewer numbered files are rather cameras or arms than steps.
_NUMBERED_WORD = re.compile(r"[A-Za-z0-9]*\d[A-Za-z0-9.-]*(?=_|$)|\d+")


@dataclass(frozen=True)
class GuessedLayout:
    episodes: str  # The pattern, which is empty if the source is the only match.
    match: FileInfo  # The first.
    patterns: list[str]  # Each FILE of a match.
    pickles: list[str]


def guess_layout(source: Location, info: FileInfo) -> GuessedLayout:
    if not info.is_folder:
        return GuessedLayout("", info, [""], [])
    listed = [file.name for file in itertools.islice(source.files(), _MOST_FILES)]
    stores = {posixpath.dirname(path) for path in listed if posixpath.basename(path) in ZARR_DOCUMENTS}
    if "" in stores:
        return GuessedLayout("", FileInfo("", True), [""], [])
    units = {_store_or_file(path, stores) for path in listed if not re.search(r"(^|/)(\.|__MACOSX)", path)}
    paths = sorted((path for path in units if path in stores or _is_readable(path)), key=natural_order)
    pickles = [path for path in listed if suffix_of(path) in PICKLE_SUFFIXES]
    if not paths and pickles:
        raise pickle_refusal(source / pickles[0], "the content")
    if not paths:
        expected = ", ".join([*KINDS, *PICTURE_SUFFIXES])
        raise bad_source(source, "holds no file that a mapping can read", f"Expected one of {expected}.")
    anchors = _anchors(FileTree(source), paths, stores)
    if len(anchors) >= _SHORTEST_SERIES and _is_one_step(FileTree(source), anchors[0]):
        anchors = list({posixpath.dirname(path): path for path in anchors}.values())
    folders = _own_folders(anchors, paths)
    if folders:
        inside = [posixpath.relpath(path, folders[0] or ".") for path in paths if _lies_in(path, folders[0])]
        return GuessedLayout(common_pattern(folders), FileInfo(folders[0], True), _as_patterns(inside), pickles)
    first = anchors[0]
    stem = re.escape(posixpath.splitext(posixpath.basename(first))[0])
    namesake = re.compile(rf"(?<![A-Za-z0-9]){stem}(?![A-Za-z0-9])")
    base = posixpath.dirname(first)
    if first in stores:
        base = first
    beside = [posixpath.relpath(path, base or ".") for path in paths if path not in anchors and namesake.search(path)]
    patterns = [namesake.sub("{name}", pattern) for pattern in _as_patterns(beside)]
    (match,) = FileTree(source).glob(glob.escape(first))
    return GuessedLayout(common_pattern(anchors), match, ["", *patterns], pickles)


def guess_groups(file: FieldFile, parent: str = "") -> list[str]:
    """The groups of a file that are numbered alike, as episodes are."""
    names = file.groups(parent)
    for shape, count in Counter(map(_shape, names)).most_common(1):
        alike = sorted((posixpath.join(parent, name) for name in names if _shape(name) == shape), key=natural_order)
        if "*" in shape and (count > 1 or len(names) == 1) and _holds_steps(file, alike[0]):
            return alike
    if parent.count("/") < 2:
        for name in names[:_KINDS_TRIED]:
            found = guess_groups(file, posixpath.join(parent, name))
            if found:
                return found
    return []


def _holds_steps(file: FieldFile, group: str) -> bool:
    """Whether a group or file has the actions of an episode, rather than one step's or none."""
    names = [name for name in file.names(group) if file.count(name)]
    actions = [name for name in names if is_action(name.removeprefix(group))]
    is_alike = len(names) == len(file.names(group)) and len(set(map(file.count, names))) == 1
    if actions and (first_named(names, REWARDS) or (is_alike and not isinstance(file, JsonFields))):
        return True
    return any(
        (file.count(name) or 0) > _WIDEST_ACTION or as_column(file.rows(name, range(1))).type.shape != ()
        for name in actions
    )


def common_pattern(paths: Sequence[str]) -> str:
    """A pattern for paths of one depth, which also takes later ones that are numbered in the same way."""
    parts = []
    for names in zip(*(path.split("/") for path in paths), strict=True):
        if len(set(names)) == 1 and not re.search(r"\d$", posixpath.splitext(names[0])[0]):
            parts.append(glob.escape(names[0]))
            continue
        suffix = posixpath.splitext(names[0])[1]
        if not suffix[1:2].isalpha() or not all(name.endswith(suffix) for name in names):
            suffix = ""
        letters = zip(*(name.removesuffix(suffix) for name in names), strict=False)
        shared = itertools.takewhile(lambda each: len(set(each)) == 1 and not each[0].isdigit(), letters)
        start = "".join(each[0] for each in shared)
        parts.append(f"{glob.escape(start)}*{suffix}")
    return "/".join(parts)


def _is_readable(path: str) -> bool:
    return suffix_of(path) in (*KINDS, *PICTURE_SUFFIXES)


def _lies_in(path: str, folder: str) -> bool:
    return not folder or path.startswith(f"{folder}/")


def _store_or_file(path: str, stores: set[str]) -> str:
    parts = path.split("/")
    return next((top for top in itertools.accumulate(parts, posixpath.join) if top in stores), path)


def _shape(path: str) -> str:
    """A file's name with a star for each number or id."""
    stem, suffix = posixpath.splitext(posixpath.basename(path))
    return _NUMBERED_WORD.sub("*", stem) + suffix


def _anchors(tree: FileTree, paths: list[str], stores: set[str]) -> list[str]:
    """The kind of file of which each episode has one: that with the actions, else the commonest."""
    kinds: dict[tuple[int, str, bool], list[str]] = defaultdict(list)
    data = [path for path in paths if path in stores or suffix_of(path) not in (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES)]
    for path in data or paths:
        holds_actions = suffix_of(path) == ".npy" and is_action(path)  # As in actions/0.npy, beside states/0.npy.
        kinds[path.count("/"), _shape(path), holds_actions].append(path)
    tried = sorted(kinds.values(), key=len, reverse=True)[:_KINDS_TRIED]
    names = {files[0]: _field_names(tree, files[0]) for files in tried}
    acting = [files for files in tried if any(map(is_action, [files[0], *names[files[0]]]))]
    best = (acting or tried)[0]
    if len(best) > 1 or len(names[best[0]]) < 2:
        return best
    # Files with names of their own, such as alice.h5 and bob.h5, are alike by their fields.
    alike = [files[0] for files in tried if names[files[0]] == names[best[0]]]
    return [path for path in alike if (path.count("/"), suffix_of(path)) == (best[0].count("/"), suffix_of(best[0]))]


def _field_names(tree: FileTree, path: str) -> list[str]:
    with suppress(SourceError), _files_at(tree, path) as files:
        file = files.open("")
        return file.names(next(iter(guess_groups(file)), ""))
    return []


def _is_one_step(tree: FileTree, path: str) -> bool:
    with suppress(SourceError), _files_at(tree, path) as files:
        file = files.open("")
        is_table = isinstance(file, CsvFields | ParquetFields)
        return not is_table and any(map(is_action, file.names())) and not (guess_groups(file) or _holds_steps(file, ""))
    return False


def _files_at(tree: FileTree, path: str) -> closing[MatchFiles]:
    return closing(MatchFiles(tree, tree.glob(glob.escape(path))[0], Account()))


def _own_folders(anchors: list[str], paths: list[str]) -> list[str]:
    """For each anchor, the highest folder that holds no other. Empty if some share a folder."""
    if len(anchors) == 1:
        return [posixpath.commonpath([posixpath.dirname(path) for path in paths])]
    for depth in range(1, anchors[0].count("/") + 1):
        folders = ["/".join(path.split("/")[:depth]) for path in anchors]
        if len(set(folders)) == len(folders):
            return folders
    return []


def _as_patterns(paths: list[str]) -> list[str]:
    """Each file by its name, and each series of numbered files by one pattern."""
    series: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        stem, suffix = posixpath.splitext(path)
        series[re.sub(r"\d+(\.\d+)?(?=[^\d/]*$)", "*", glob.escape(stem)) + suffix].append(glob.escape(path))
    patterns = []
    for pattern, files in series.items():
        suffix = suffix_of(pattern)
        is_series = len(files) >= _SHORTEST_SERIES or (suffix in PICTURE_SUFFIXES and len(files) > 1)
        if is_series and suffix not in VIDEO_SUFFIXES:
            patterns.append(pattern)
        elif suffix not in PICTURE_SUFFIXES:
            patterns += files
    return patterns
