"""The format that is a mapping, and the base of the built-in layouts that are little more than one."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from ...containers.candidate import Candidate
from ...containers.documents import natural_order
from ...containers.fields.file import FieldFile
from ...errors import SourceError, bad_source
from ...long_lists import LazyList
from ...model.episode import EpisodeData
from ...storage import FileInfo, Location
from ..blame import is_source_fault
from ..source import Entry, Plan, Source
from .cuts import cut_rows
from .episode import EpisodeReader, FlatRun
from .files import MatchFiles, Reference, label, names_a_file, suggestion
from .schema import EpisodeMapping
from .tree import FileTree


class EpisodePlace(NamedTuple):
    """Where an episode lies."""

    match: FileInfo  # Named by its path below the source.
    group: str = ""
    run: FlatRun | None = None
    is_broken: bool = False  # The match could not be cut into episodes, and stands for all of them.


class MappedSource(Source[EpisodePlace]):
    """Files in any layout, read through the mapping in the option `mapping`."""

    format = "mapping"
    known_options = {"mapping": "what --mapping gives"}  # noqa: RUF012

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(location, options)
        self._files: MatchFiles | None = None
        self._reader: EpisodeReader | None = None
        self._surveyed: set[str] = set()
        self.resources.callback(self._close_files)

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        return candidate.location

    @cached_property
    def mapping(self) -> EpisodeMapping:
        mapping = EpisodeMapping.load(self.options["mapping"])
        if mapping.log_cut or mapping.definitions or any(c.joints or c.frames for c in mapping.columns.values()):
            keys = "`marker`, `gap`, `ranges`, `definitions`, `joints` and `frames`"
            raise bad_source(self.location, f"is read as files, and {keys} are for robot logs", "Leave them out.")
        return mapping

    def mapping_for(self, files: MatchFiles, group: str) -> EpisodeMapping:
        """The mapping of one match or group, in a layout whose fields decide their columns."""
        return self.mapping

    def complete(self, episode: EpisodeData, files: MatchFiles, place: EpisodePlace) -> None:
        """Add to an episode what a mapping cannot say."""

    def dataset_metadata(self) -> dict[str, Any]:
        if self.mapping.fps:
            return {"fps": self.mapping.fps}
        return {}

    def file_patterns(self) -> list[str]:
        """Each FILE of a match on which its episodes depend."""
        mapping = self.mapping
        references = [mapping.success, mapping.seed, *mapping.cut_references]
        references += [
            text for text in (mapping.instruction, *mapping.metadata.values()) if text and names_a_file(text)
        ]
        for column in mapping.columns.values():
            references += [column.final, *(text for part in column.parts for text in (part.source, part.time))]
        return list(dict.fromkeys(Reference.parse(text).file for text in references if text))

    @property
    def is_folder(self) -> bool:
        return self._location_info.is_folder

    @cached_property
    def tree(self) -> FileTree:
        if self._location_info.is_folder:
            return FileTree(self.location)
        return FileTree(self.location.parent)

    @cached_property
    def _episodes(self) -> Reference:
        return Reference.parse(self.mapping.episodes or "")

    def matches(self) -> list[FileInfo]:
        """The folders or files that hold episodes, in order."""
        if not self._location_info.is_folder:
            return [self._location_info]
        pattern = self._episodes.file
        found = self.tree.glob(pattern)
        if not found:
            depth = "/".join("*" for _ in pattern.strip("/").split("/"))
            names = [each.name for each in self.tree.glob(depth) or self.tree.glob("*")]
            advice = suggestion(pattern, names[:1000])
            raise bad_source(self.location, f"holds nothing that matches `episodes`, {pattern!r}", advice)
        return found

    @cached_property
    def _states(self) -> dict[FileInfo, tuple[str, int]]:
        """The version and size of each match. One with none of the mapping's files is something else."""
        matches, patterns = self.matches(), self.file_patterns()
        states = self.tree.each(lambda match: MatchFiles(self.tree, match, self.account).state(patterns), matches)
        found = {match: state for match, state in zip(matches, states, strict=True) if state}
        if not found:
            raise MatchFiles(self.tree, matches[0], self.account).no_file(patterns[0])
        for match in matches:
            if match not in found:
                self.account.warn(f"{match.name!r} has none of the mapping's files, so it is no episode.")
        return found

    def file_versions(self) -> Mapping[str, str]:
        return {match.name: version for match, (version, _) in self._states.items()}

    def plan(self) -> Plan[EpisodePlace]:
        parts: list[Sequence[Entry[EpisodePlace]]] = []
        failures = []
        for match, (version, size) in self._states.items():
            try:
                parts += list(self._entries(match, version, size))
            except Exception as error:
                if not is_source_fault(error):
                    raise
                failures.append(error)
                parts.append([Entry(self.key(match), version, size, EpisodePlace(match, is_broken=True))])
        if len(failures) == len(self._states):
            raise failures[0]
        by_place = self.mapping.cut not in (None, "ids")
        entries = LazyList.joining(parts)
        return Plan(entries, self.dataset_metadata(), positional_keys=by_place, is_partial=bool(failures))

    def key(self, match: FileInfo, *inner: str) -> str:
        """An episode's name: its match, unless that is the source itself, and its place in that."""
        if not self._location_info.is_folder or not match.name:
            return "/".join(filter(None, inner)) or self.location.name
        return "/".join(filter(None, [match.name, *inner]))

    def _entries(self, match: FileInfo, version: str, size: int) -> Iterator[Sequence[Entry[EpisodePlace]]]:
        """Those of each of the match's groups."""
        cut = self.mapping.cut
        if not cut and not self._episodes.field:
            yield [Entry(self.key(match), version, size, EpisodePlace(match))]
            return
        files = self.files_of(match)
        groups = [""]
        if self._episodes.field:
            groups = _groups(files.open(""), self._episodes.field)
        for group in groups:
            whole = Entry(self.key(match, group), version, size // len(groups), EpisodePlace(match, group))
            if cut:
                yield self._cut(whole, cut, size, len(groups))
            else:
                yield [whole]

    def _cut(self, whole: Entry[EpisodePlace], cut: str, size: int, groups: int) -> Sequence[Entry[EpisodePlace]]:
        """The episodes in the flat arrays of one of a match's groups. `size` is the match's."""
        match, group = whole.locator.match, whole.locator.group
        files = self.files_of(match)
        reader = self._reader_of(files, group)
        rows = reader.flat_rows()
        runs = cut_rows(reader.mapping.cut or cut, reader.cut_fields, rows, self.account)
        row_bytes = max(size, *(file.decoded_bytes() for file in files.opened.values())) / groups / max(1, rows)
        is_sequential = any(file.is_sequential for file in files.opened.values())

        def make() -> Iterator[Entry[EpisodePlace]]:
            for number, (name, run) in enumerate(runs):
                place = EpisodePlace(match, group, FlatRun(run, number, rows, len(runs)))
                follows = is_sequential and number > 0
                yield Entry(self.key(match, group, name), whole.version, int(row_bytes * len(run)), place, follows)

        return LazyList(len(runs), make)

    def read(self, entry: Entry[EpisodePlace]) -> EpisodeData:
        place = entry.locator
        if place.is_broken:
            list(self._entries(place.match, entry.version, entry.size))
            raise SourceError("It could not be read when the job was planned, and has changed since. Run again.")
        files = self.files_of(place.match)
        reader = self._reader_of(files, place.group)
        episode = reader.read(entry.key, place.run)
        self.absent_parts = reader.absent
        if "mapping" in self.options:  # A user's mapping may be misspelt, unlike a built-in one.
            for name in reader.lacking:
                self.account.warn(f"Some episodes lack the optional {name!r}. If all do, check its file and field.")
            for name, parts in groupby(reader.columns, lambda column: column.name):
                self.account.join(name, [field.label for part in parts for field in part.fields])
        self.complete(episode, files, place)
        self._account_for_the_rest(files, place.group)
        return episode

    def files_of(self, match: FileInfo) -> MatchFiles:
        """A match's files. Those of the match before are closed."""
        if self._files is None or self._files.match != match:
            self._close_files()
            self._files = MatchFiles(self.tree, match, self.account)
        return self._files

    def _close_files(self) -> None:
        if self._files:
            self._files.close()
        self._files = self._reader = None

    def _reader_of(self, files: MatchFiles, group: str) -> EpisodeReader:
        if self._reader is None or self._reader.group != group:
            self._reader = EpisodeReader(self.mapping_for(files, group), files, group)
        return self._reader

    def _account_for_the_rest(self, files: MatchFiles, group: str) -> None:
        """Once a task, since the files of one layout are alike."""
        for pattern in files.opened.keys() - self._surveyed:
            self._surveyed.add(pattern)
            within = ""
            if not pattern:
                within = group
            for name in files.opened[pattern].names(within):
                field = label(pattern, within, name)
                if name and field not in self.account.fields:
                    self.account.drop(field, "the mapping does not name it")


class BuiltInLayout(MappedSource):
    """A format with a mapping of its own. It overrides `detect`, `mapping`, and the other methods that it needs."""

    known_options = {}  # noqa: RUF012


def _groups(file: FieldFile, pattern: str) -> list[str]:
    """The groups of a file that match, in natural order."""
    found = [""]
    for part in pattern.strip("/").split("/"):
        inside = [posixpath.join(parent, name) for parent in found for name in file.groups(parent)]
        found = [path for path in inside if fnmatchcase(posixpath.basename(path), part)]
        if not found:
            raise bad_source(
                file.location, f"has no group that matches {pattern!r}", suggestion(pattern, inside[:1000])
            )
    return sorted(found, key=natural_order)
