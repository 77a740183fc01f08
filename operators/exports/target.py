"""What an export format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..corpus.layout import Layout
from ..storage import Location
from .contents import Contents, Notes


@dataclass(frozen=True)
class ExportOptions:
    layout: Layout  # Holds `images`, `compression`, `chunk_size` and `chunks`.
    fps: float | None


@dataclass
class Written:
    """The result of one piece."""

    units: int
    notes: Notes = field(default_factory=Notes)
    details: Any = None  # For `finish`.


class Target(ABC):
    """One export. Making it checks that the episodes fit and writes nothing.

    Pieces are written in any order, on workers if it is `parallel`. Only `finish` makes the export look complete.
    """

    parallel: ClassVar[bool] = True
    unit: ClassVar[str] = "episodes"
    takes: ClassVar[tuple[str, ...]] = ()  # The options that apply to it.
    # In a folder: the entries that are the export's, and the file whose presence tells readers that it is whole.
    entries: ClassVar[tuple[str, ...]] = ()
    last_file: ClassVar[str] = ""

    def __init__(self, contents: Contents, destination: Location, options: ExportOptions, notes: Notes) -> None:
        self.contents, self.destination, self.options = contents, destination, options
        self.bytes = 0  # To handle, for cutting the work.
        self.total = len(contents)  # In units.
        self.prepare(notes)

    @classmethod
    def is_one_file(cls, destination: Location) -> bool:
        return not cls.entries

    @abstractmethod
    def prepare(self, notes: Notes) -> None:
        """Choose the target's name and type for each column, and note what is lost."""

    @abstractmethod
    def pieces(self) -> Sequence[Any]: ...

    def begin(self, resources: ExitStack) -> None:  # noqa: B027
        """Open what all pieces write to, in a target that is not parallel."""

    @abstractmethod
    def write(self, piece: Any) -> Written: ...

    def condense(self, written: Sequence[Written]) -> None:  # noqa: B027
        """Called as each result joins those before it, to fold in what would be too large to keep for every piece."""

    @abstractmethod
    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        """Takes the results in the order of `pieces`."""
