"""What a format plug-in implements. It knows nothing of Ray, retries or the corpus."""

from __future__ import annotations

import copyreg
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, Self, runtime_checkable

from ..containers.account import Account
from ..containers.bands import SMALL_BYTES
from ..errors import UsageError
from ..long_lists import LazyList
from ..model.episode import EpisodeData
from ..storage import FileInfo, Location
from ..storage.failures import no_such_file

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from ..containers.candidate import Candidate

    Locator = TypeVar("Locator", default=Any)  # A format need not name its own.
else:
    from typing import TypeVar

    Locator = TypeVar("Locator")

_CHEAP_TO_FETCH_AGAIN = 2 * 2**20
_LARGEST_BANDED_TASK = 512 * 2**20
_TASK_PER_SHARED_BYTE = 4


@dataclass(frozen=True, slots=True)
class Entry(Generic[Locator]):
    """One episode of a source, as small plain data."""

    key: str  # The source's own name for it, the same in every run.
    version: str  # Changes when its content may have. Built from the versions of the files that hold it.
    size: int  # Roughly the bytes to handle: decoded where data is decoded, stored where it is copied.
    # Whatever else `read` needs to find it without planning again.
    locator: Locator = None  # type: ignore[assignment]
    follows: bool = False  # Cheap only right after the entry before it, so no task should start here.


# A plan packs millions, and a dataclass's own way takes several times as long. Subclasses keep that way.
copyreg.pickle(Entry, lambda entry: (Entry, (entry.key, entry.version, entry.size, entry.locator, entry.follows)))


@dataclass(frozen=True)
class Pair:
    """A preference between two episodes of the source."""

    keys: tuple[str, str]
    votes: tuple[float, float]
    priors: tuple[tuple[float, float], tuple[float, float]] | None = None
    spans: tuple[tuple[int, int], tuple[int, int]] | None = None  # Steps of each side, if not all of them.
    other_member: str | None = None  # The dataset of the second side, if it is another member of the source.


@dataclass
class Plan(Generic[Locator]):
    """A source's episodes in their natural order, and what it says about itself."""

    entries: Sequence[Entry[Locator]]  # A huge source may make them as they are gone through.
    metadata: dict[str, Any] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    positional_keys: bool = False  # Keys are only places, so after a change they may mean other episodes.
    is_partial: bool = False  # Damage hides some episodes, so one that is not listed may still be there.
    lost: frozenset[str] = frozenset()  # Keys that are not listed because the source knows that it has lost them.


class NoSteps(Exception):
    """Raised by `read` for a record too short to hold a step. It counts as filtered, with this reason.

    Raised by `plan` for a dataset in which nothing has been recorded yet. Beside other datasets, it is ignored.
    """


@runtime_checkable
class SupportsPreview(Protocol):
    """A `Source` whose `read` goes through all of an episode's bytes, which planning should not do as well."""

    def preview(self, entry: Entry) -> EpisodeData | None:
        """The episode's first steps, with all its columns. None if only `read` can tell."""


class Source(ABC, Generic[Locator]):
    """One dataset in an outside format, read in place.

    The driver calls `plan` once. Each task makes a new instance and calls `read` for a run of adjacent entries, so an
    instance may keep files open and blocks cached. Whatever either raises is reported with the source and episode.
    """

    format: ClassVar[str]
    # The format's own options, each with a line of help. Values arrive as text or as plain values.
    known_options: ClassVar[Mapping[str, str]] = {}
    # The folders in a dataset's root that belong to it. The others are searched for more datasets. None means all.
    own_folders: ClassVar[tuple[str, ...] | None] = None
    # Whether `read` gives the planned version even after the source has changed, as a snapshot does.
    reads_planned_version: ClassVar[bool] = False
    # What the episode last read shows less than a whole source would: the names of the chunks or files that `read`
    # filled in or left out, because they may be rightly absent or may not have arrived. A part has the same name in
    # every run, and one that is surely lost fails the episode instead. Such a read never replaces a fuller one.
    absent_parts: Sequence[str] = ()
    # Those of the parts that are whole cameras. A stored episode that has no more cameras never had them.
    absent_cameras: Sequence[str] = ()
    # The keys of episode metadata that earlier versions of the format did not give. An episode that was stored
    # without them does not differ from its source for that.
    later_metadata: ClassVar[tuple[str, ...]] = ()
    # The row shapes of the dataset that is added to, set before reading. A source that could read a field in two ways
    # keeps to the way that is stored.
    stored_shapes: Mapping[str, list[int] | None] = {}
    # That dataset's metadata, for the same purpose. It is set before planning too.
    stored_metadata: Mapping[str, Any] = {}

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self.location = location
        self.options = options or {}
        self.account = Account()
        # A task's entries, set before it reads, to fetch their bytes early.
        self.expected: Sequence[Entry[Locator]] = ()
        self.resources = ExitStack()  # Closed with the source.

    @classmethod
    @abstractmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        """The dataset's root if the candidate is in this format, judging by content."""

    @classmethod
    def members(cls, root: Location) -> list[str | None]:
        """The datasets at a root that holds several. Each is opened with its name as the option `member`."""
        return [None]

    @classmethod
    def parts(cls, children: Sequence[FileInfo]) -> Sequence[FileInfo]:
        """The files of a folder that are one dataset together, in a format that also reads each alone."""
        return ()

    def file_versions(self) -> Mapping[str, str]:
        """The version of each of the dataset's files. While they stay the same, so does the plan."""
        info = self.location.info()
        if info and not info.is_folder:
            return {info.name: info.version}
        if info is None or not self.location.can_list:
            return {}
        if self.own_folders is None:
            return {file.name: file.version for file in self.location.files()}
        children = self.location.children()
        versions = {child.name: child.version for child in children if not child.is_folder}
        for folder in {child.name for child in children if child.is_folder}.intersection(self.own_folders):
            versions |= {f"{folder}/{file.name}": file.version for file in (self.location / folder).files()}
        return versions

    @cached_property
    def _location_info(self) -> FileInfo:
        info = self.location.info()
        if info is None:
            raise no_such_file(self.location)
        return info

    @abstractmethod
    def plan(self) -> Plan[Locator]:
        """List the episodes, reading no frames. A damaged episode is listed too, and fails in `read`."""

    @abstractmethod
    def read(self, entry: Entry[Locator]) -> EpisodeData:
        """One episode, the same on every attempt. Large columns are lazy, and last until the next `read`.

        A source that can lack parts of an episode sets `absent_parts` here, for every episode, before it returns.
        """

    def choice(self, option: str, allowed: Sequence[str]) -> str:
        """The value of an option that takes one of a few words. The first is the default."""
        value = str(self.options.get(option, allowed[0])).lower()
        if value not in allowed:
            raise UsageError(f"The {self.format} option {option} takes {' or '.join(allowed)}, found {value!r}.")
        return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()


def spaced(entries: Iterable[Entry[Locator]], shared: Iterable[int]) -> list[Entry[Locator]]:
    """Keep tasks from starting where it is dear. One that starts at an entry fetches its `shared` bytes again."""
    return list(each_spaced(zip(entries, shared, strict=True)))


def each_spaced(entries: Iterable[tuple[Entry[Locator], int]]) -> Iterator[Entry[Locator]]:
    """`spaced` for entries that are made one by one, each with its shared bytes."""
    return _mark_followers(
        (entry, _TASK_PER_SHARED_BYTE * shared if shared > _CHEAP_TO_FETCH_AGAIN else 0) for entry, shared in entries
    )


def spaced_by_bands(
    entries: Sequence[Entry[Locator]], band_bytes: int, ratio: int = _TASK_PER_SHARED_BYTE
) -> Sequence[Entry[Locator]]:
    """`spaced` for episodes cut from chunked arrays, where the tasks at any border both decode a band of chunks."""
    if band_bytes <= SMALL_BYTES:
        return entries
    least = min(ratio * band_bytes, _LARGEST_BANDED_TASK)
    return LazyList(len(entries), lambda: _mark_followers((entry, least) for entry in entries))


def _mark_followers(entries: Iterable[tuple[Entry[Locator], int]]) -> Iterator[Entry[Locator]]:
    """A task may start at an entry once the task before it holds the bytes that come with that entry."""
    task_bytes = 0
    for number, (entry, needed) in enumerate(entries):
        if number and task_bytes < needed:
            entry = replace(entry, follows=True)
        if not entry.follows:
            task_bytes = 0
        task_bytes += entry.size
        yield entry
