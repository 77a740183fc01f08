"""Finding the datasets in a file, folder, glob or bucket prefix."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from ..containers.candidate import Candidate
from ..containers.documents import natural_order
from ..containers.fields.file import PICKLE_SUFFIXES, pickle_refusal
from ..containers.listing import fingerprint
from ..errors import MissingFileError, RollmillError, SourceError, bad_source, reworded
from ..model.schema import MAX_NESTING
from ..storage import FileInfo, Location
from ..storage.lfs import refuse_lfs_pointer
from .blame import is_source_fault, why_unreadable
from .corpus import names_a_snapshot
from .registry import format_names, load_format
from .source import Source

_DATA_FILE = re.compile(r"\.(hdf5|h5|zarr\.zip|parquet|arrow|tfrecord[-\w]*|riegeli)$|^\.zarray$", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|gz|bz2|xz|zst|7z|rar)$", re.IGNORECASE)
_LEVELS_ABOVE = 3
_CLUTTER = ("__MACOSX", "__pycache__", "lost+found")
_PLACES_PER_GROUP = 64
_SECONDS_PER_LOCAL_LOOK, _SECONDS_PER_REMOTE_LOOK = 0.002, 0.05

# Like `map`, but perhaps in other processes. It is also told how long one core would take, and what the items are.
Spread: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any], float, str], list[Any]]
_Sighting: TypeAlias = tuple[Location, FileInfo | None]


@runtime_checkable
class SharesFolders(Protocol):
    """A format that takes its own files from any depth, and leaves the rest to other formats."""

    @classmethod
    def own_files(cls, root: Location, files: Sequence[FileInfo]) -> set[str]:
        """The names of those among all the files below `root`."""


@dataclass(frozen=True)
class FoundDataset:
    """A dataset that the search recognised."""

    location: Location
    format: str
    name: str  # Its path below the source, else the source's last part.
    member: str | None = None  # Which dataset, where the location holds several.
    recorded_as: str | None = None  # Where the corpus has it under one of its earlier addresses.

    @property
    def address(self) -> str:
        return self._with_member(self.location.identity)

    @property
    def identity(self) -> str:
        """The source of its dataset in the corpus."""
        return self.recorded_as or self.address

    def earlier_addresses(self, revision: str | None) -> list[str]:
        """What the first release recorded instead, for a source that was given with this revision."""
        return [self._with_member(place) for place in self.location.earlier_identities(revision)]

    def _with_member(self, place: str) -> str:
        if self.member is None:
            return place
        return f"{place}#{self.member}"


@dataclass
class Discovery:
    """All that the search of one source found."""

    datasets: list[FoundDataset] = field(default_factory=list)
    broken: dict[str, RollmillError] = field(default_factory=dict)  # Why each likely place cannot be read.
    ignored: list[str] = field(default_factory=list)  # Files that are part of no dataset.


class KnownDataset(NamedTuple):
    """What an earlier search found at a place. While its files are the same, none is opened to recognise it."""

    format: str
    files: str  # As `files_at` gave them.


def files_at(place: Location) -> str | None:
    """A fingerprint of all that is at a pinned place, whose listing is at hand. None for any other."""
    if place.revision is None:
        return None
    return fingerprint(place.info(), list(place.files()))


def discover(
    source: Location,
    format: str | None,
    skip: Location,
    spread: Spread | None = None,
    known: Mapping[str, KnownDataset] | None = None,
) -> Discovery:
    """Search a source. `skip` is the destination, which may lie inside it. `known` goes by the places' identities."""
    search = _Search([format] if format else format_names(), {_Search.real(skip)}, spread, known or {})
    try:
        source = source.pinned()
    except MissingFileError as error:
        return Discovery(broken={str(source): why_unreadable(source, error)})
    top = source.above_pattern
    info = source.info()
    if info is None and names_a_snapshot(source):
        info = FileInfo(source.name, True)
    if info:
        search.visit(source, info, source, 0)
    elif top:
        matches = sorted(source.glob(), key=lambda match: natural_order(match.identity))
        search.visit_all([(match, None) for match in matches], top, 0)
        if matches:
            info = matches[-1].info()
    findings = search.findings
    if not findings.datasets and not findings.broken:
        source.children()  # A missing bucket or a refusal shows only here.
        if info is None:
            reason, advice = "nothing is there", "Check the path."
        elif not findings.ignored:
            reason, advice = "it is empty", "Check the path."
        else:
            reason, advice = f"found no dataset, only other files such as {findings.ignored[0]}", search.expected
        findings.broken[str(source)] = SourceError(f"{source}: {reason}. {advice}", file=source, reason=reason)
    if info and not findings.datasets and source.is_local:
        hint = _hint(source, format)
        if hint:
            first = next(iter(findings.broken.values()))
            findings.broken = {str(source): reworded(first, f"{first} {hint}")}
    return findings


def _hint(source: Location, format: str | None) -> str | None:
    """For a source without datasets: the dataset that it is a part of, or the format that it is really in."""
    if format:
        for name in format_names():
            if _detect(name, source):
                return f"It looks like {name}: leave out --format."
    place = source
    for _ in range(_LEVELS_ABOVE):
        place = place.parent
        for name in format_names():
            if load_format(name).own_folders == ():
                continue
            root = _detect(name, place)
            if root:
                return f"It lies inside the {name} dataset {root}, which may be the source to give."
    return None


def _detect(format: str, place: Location) -> Location | None:
    try:
        info = place.info()
        if info is None:
            return None
        candidate = Candidate(place, info)
        with candidate.resources:
            return load_format(format).detect(candidate)
    except RollmillError:
        return None


def whole_folder(files: Sequence[FoundDataset]) -> FoundDataset | None:
    """The dataset that files of one folder and format are all the parts of, as when a shell expands `*.parquet`."""
    format, folder = files[0].format, files[0].location.parent
    if len(files) < 2 or load_format(format).own_folders != ():
        return None
    parts = {part.name for part in load_format(format).parts(folder.children())}
    if parts != {file.location.name for file in files} or not _detect(format, folder):
        return None
    return FoundDataset(folder, format, posixpath.dirname(files[0].name) or folder.name)


def _search_group(
    formats: list[str],
    seen: set[str],
    known: Mapping[str, KnownDataset],
    top: Location,
    depth: int,
    places: list[_Sighting],
) -> Discovery:
    search = _Search(formats, seen, None, known)
    search.visit_all(places, top, depth)
    return search.findings


def _dataset_name(root: Location, top: Location, member: str | None) -> str:
    name = root.relative_to(top) or root.name
    if member is None:
        return name
    if root == top:
        return member
    return f"{name}/{member}"


def _inside(candidate: Candidate) -> list[_Sighting]:
    return [
        (candidate.location / name, candidate.children[name])
        for name in sorted(candidate.children, key=natural_order)
        if name not in _CLUTTER and (not name.startswith(".") or name in (".zarray", ".minari"))
    ]


def _lacks_its_end(candidate: Candidate) -> bool:
    """Parquet and Arrow files end as they begin. HDF5 and zip files that are cut short fail when they are opened."""
    size = candidate.info.size
    for signature in (b"PAR1", b"ARROW1"):
        if candidate.head.startswith(signature):
            return size == len(signature) or candidate.location.read(size - len(signature), size) != signature
    return False


class _Search:
    """Walks folders and asks each format about each place. `seen` holds the real paths not to visit."""

    def __init__(
        self, formats: list[str], seen: set[str], spread: Spread | None, known: Mapping[str, KnownDataset]
    ) -> None:
        self.findings = Discovery()
        self.expected = f"Expected {', '.join(formats)}."
        if len(formats) > 1:
            self.expected = (
                f"Expected one of {', '.join(formats)}. For any other layout, `rollmill scan SOURCE` shows what it "
                "holds and drafts a --mapping."
            )
        self._formats = {name: load_format(name) for name in formats}
        self._seen, self._spread, self._known = set(seen), spread, known
        self._roots: set[str] = set()

    def visit(self, location: Location, info: FileInfo, top: Location, depth: int) -> None:
        real = self.real(location)
        if real in self._seen:
            return
        self._seen.add(real)
        candidate = Candidate(location, info)
        try:
            with candidate.resources:
                source = self._recognise(candidate, top)
                if not source and not info.is_folder:
                    self._reject_file(candidate, named=location == top)
            if info.is_folder and source and isinstance(source, SharesFolders):
                self._visit_rest(candidate, source, top, depth)
                return
            if not info.is_folder or (source and source.own_folders is None):
                return
            if depth > MAX_NESTING:
                raise SourceError(
                    f"{location}: folders are nested more than {MAX_NESTING} deep. Give a deeper source.", file=location
                )
        except Exception as error:
            if not is_source_fault(error):
                raise
            self.findings.broken[str(location)] = why_unreadable(location, error)
            return
        inside = _inside(candidate)
        if not source:
            self.visit_all(inside, top, depth + 1)
            return
        # A dataset may keep anything beside its data, so what is no dataset there is no fault.
        own = {*(source.own_folders or ()), *(part.name for part in source.parts(list(candidate.children.values())))}
        others: list[_Sighting] = [
            (at, info)
            for at, info in inside
            if info
            and at.name not in own
            and (info.is_folder or _DATA_FILE.search(at.name) or _ARCHIVE.search(at.name))
        ]
        broken, self.findings.broken = self.findings.broken, {}
        self.visit_all(others, top, depth + 1)
        self.findings.ignored += self.findings.broken
        self.findings.broken = broken

    def _visit_rest(self, candidate: Candidate, source: SharesFolders, top: Location, depth: int) -> None:
        """Search, for the other formats, the places that hold more than the dataset's own files."""
        root = candidate.location
        files = list(root.files())
        own = source.own_files(root, files)
        taken = {name.partition("/")[0] for name in own}
        taken -= {file.name.partition("/")[0] for file in files if file.name not in own}
        formats = [name for name, kind in self._formats.items() if not isinstance(kind, SharesFolders)]
        search = _Search(formats, self._seen, self._spread, self._known)
        search.visit_all([(at, info) for at, info in _inside(candidate) if at.name not in taken], top, depth + 1)
        self._add(Discovery(search.findings.datasets))
        places = {str(root / name) for name in own}
        self.findings.ignored += [at for at in (*search.findings.ignored, *search.findings.broken) if at not in places]

    def visit_all(self, places: list[_Sighting], top: Location, depth: int) -> None:
        """Each costs a few requests, so many are looked at in groups, side by side."""
        if not self._spread or len(places) <= _PLACES_PER_GROUP:
            for location, known in places:
                info = known or location.info()
                if info:
                    self.visit(location, info, top, depth)
            return
        groups = [places[start : start + _PLACES_PER_GROUP] for start in range(0, len(places), _PLACES_PER_GROUP)]
        seconds = len(places) * (_SECONDS_PER_LOCAL_LOOK if top.is_local else _SECONDS_PER_REMOTE_LOOK)
        work = partial(_search_group, list(self._formats), self._seen, self._known, top, depth)
        for group in self._spread(work, groups, seconds, "groups of files searched"):
            self._add(group)

    def _add(self, group: Discovery) -> None:
        new = [found for found in group.datasets if self.real(found.location) not in self._roots]
        self._roots.update(self.real(found.location) for found in new)
        self.findings.datasets += new
        self.findings.broken |= group.broken
        self.findings.ignored += group.ignored

    def _recognise(self, candidate: Candidate, top: Location) -> type[Source] | None:
        known = self._known_format(candidate.location)
        if known:
            self._note(candidate.location, known, top, lambda root: [None])
            return self._formats[known]
        taken = {}  # A format would open the files that are datasets in another, to see whether the folder is its own.
        if self._known:
            files = (name for name, child in candidate.children.items() if not child.is_folder)
            taken = {name: self._known_format(candidate.location / name) for name in files}
        for format, source in self._formats.items():
            shown = candidate
            if set(taken.values()) - {None, format}:
                shown = copy(candidate)
                shown.children = {
                    name: child for name, child in candidate.children.items() if taken.get(name) in (None, format)
                }
            root = source.detect(shown)
            if root:
                self._note(root, format, top, source.members)
                return source
        return None

    def _known_format(self, place: Location) -> str | None:
        known = self._known and self._known.get(place.identity)
        if known and known.format in self._formats and known.files == files_at(place):
            return known.format
        return None

    def _note(
        self, root: Location, format: str, top: Location, members: Callable[[Location], list[str | None]]
    ) -> None:
        if self.real(root) not in self._roots:
            self._roots.add(self.real(root))
            for member in members(root):
                self.findings.datasets.append(FoundDataset(root, format, _dataset_name(root, top, member), member))

    def _reject_file(self, candidate: Candidate, named: bool) -> None:
        location = candidate.location
        if not named and not _DATA_FILE.search(location.name):
            self.findings.ignored.append(str(location))
            return
        if location.is_local and not os.path.exists(location.path):
            raise bad_source(location, "is a link to a missing file", "Restore that, or remove the link.")
        if not candidate.info.size:
            raise bad_source(location, "is empty", "Copy or download it again.")
        refuse_lfs_pointer(location, candidate.head)
        if location.name.lower().endswith(PICKLE_SUFFIXES):
            raise pickle_refusal(location, "the content")
        if _ARCHIVE.search(location.name):
            raise bad_source(
                location,
                "is not recognised: of archives, only a whole zip of one Zarr group is read in place",
                "Unpack it, and give the result.",
            )
        if _lacks_its_end(candidate):
            raise bad_source(location, "lacks the end that its format has: it is cut short", "Copy it again.")
        raise SourceError(
            f"{location} is not recognised: its layout is not one that is read. {self.expected}", file=location
        )

    @staticmethod
    def real(location: Location) -> str:
        if location.is_local:
            return os.path.realpath(location.path)
        return str(location)
