"""What an export format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import xxhash

from ..corpus.shards.layout import Layout
from ..storage import Location
from .contents import Contents, Notes

_PIECE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class TargetOptions:
    layout: Layout  # Holds `images`, `compression`, `chunk_size` and `chunks`.
    fps: float | None


@dataclass(frozen=True)
class Places:
    """Where one export is written."""

    final: Location  # What the user named.
    draft: Location  # What the format writes: the final place, unless an earlier folder stands there.
    scratch: Location  # A folder that all workers reach, and that is removed at the end.


def digest_of(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


class ExportPart(NamedTuple):
    """Files that are written together, and that an update may keep."""

    files: list[str]
    details: Any  # JSON values that the format needs again when it keeps them.


@dataclass
class Written:
    """The result of one piece."""

    units: int
    notes: Notes = field(default_factory=Notes)
    details: Any = None  # For `finish`.
    parts: dict[str, ExportPart] = field(default_factory=dict)  # By the digest of what decides them.
    kept: dict[str, str] = field(default_factory=dict)  # Files of the earlier export, by their new names.

    def add_part(self, digest: str, files: list[str], details: object = ()) -> None:
        self.parts[digest] = ExportPart(files, details)


class Target(ABC):
    """One export in one format. Making it checks that the episodes fit, and writes nothing.

    Pieces are written in any order, on workers if it is `parallel`. Only `finish` makes the export look complete.
    """

    parallel: ClassVar[bool] = True
    unit: ClassVar[str] = "episodes"
    takes: ClassVar[tuple[str, ...]] = ()  # The options that apply to it.
    holds_pairs: ClassVar[bool] = False
    # In a folder: the entries that are the export's, and the file whose presence tells readers that it is whole.
    entries: ClassVar[tuple[str, ...]] = ()
    last_file: ClassVar[str] = ""
    # Where among its entries `--update` finds what the export was made from. Without it, that lies beside the export.
    record_file: ClassVar[str] = ""
    card_tags: ClassVar[tuple[str, ...]] = ()  # By which the Hub finds datasets of its kind.

    def __init__(self, contents: Contents, places: Places, options: TargetOptions, notes: Notes) -> None:
        self.contents, self.places, self.options = contents, places, options
        self.destination = places.draft
        self.bytes = 0  # To handle, which decides whether workers are worth starting.
        self.total = len(contents)  # In units.
        self.recipe = ""  # A digest of the format, its options and this build.
        self.earlier_parts: dict[str, ExportPart] = {}  # In an update, those whose files are intact.
        self.prepare(notes)

    @classmethod
    def place_for(cls, destination: Location) -> Location:
        """The export's own folder or file, for what the user named. It refuses a name that the format cannot have."""
        return destination

    @classmethod
    def is_one_file(cls, destination: Location) -> bool:
        return not cls.entries

    @classmethod
    def hub_tag(cls) -> str | None:
        """The git tag under which the format's own tool looks for a dataset on the Hub."""
        return None

    @abstractmethod
    def prepare(self, notes: Notes) -> None:
        """Choose the target's name and type for each column, and note what is lost."""

    def pieces(self) -> Sequence[Any]:
        """The parts of the work. By default they are ranges of adjacent episodes."""
        row_bytes = sum(facts.type.row_bytes for facts in self.contents.columns.values() if facts.type)
        self.bytes = row_bytes * int(self.contents.num_steps.sum())
        return self.contents.cut(row_bytes, _PIECE_BYTES)

    def begin(self, resources: ExitStack) -> None:  # noqa: B027
        """Open what all pieces write to, in a target that is not parallel.

        `resources` closes after `finish`. It sees an exception if the export fails or stops early.
        """

    @abstractmethod
    def write(self, piece: Any) -> Written:
        """Write one piece. On workers it may run twice, and must then write the same files."""

    def part(self, places: range, *facts: object) -> str:
        """The digest of files that depend only on these episodes, the options and these facts."""
        return digest_of(self.recipe, self.contents.digests[places.start : places.stop].tolist(), facts)

    def keep(self, digest: str, written: Written, names: list[str] | None = None) -> Any:
        """Take over the earlier export's files of a part, under new `names` if given. Returns the part's details.

        None means that it has to be written, and then given to `written.add_part`.
        """
        earlier = self.earlier_parts.get(digest)
        if earlier is None:
            return None
        names = names or earlier.files
        written.add_part(digest, names, earlier.details)
        written.kept |= dict(zip(names, earlier.files, strict=True))
        return earlier.details

    def condense(self, written: Sequence[Written]) -> None:  # noqa: B027
        """Called as each result joins those before it, to fold in what would be too large to keep for every piece."""

    @abstractmethod
    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        """Complete the export, given the results in the order of `pieces`."""

    def pause(self, details: list[Any]) -> list[Any] | None:
        """Let the next run go on after the first pieces: return their details as JSON values and arrays.

        None makes the next run start afresh.
        """
        return None

    def resume(self, saved: list[Any]) -> list[Any]:
        """The details again, from what `pause` returned. It is called before `begin`."""
        return saved
