"""What a kind of file implements, so that mappings and `scan` can read it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from ...errors import SourceError, bad_content
from ...model.columns import Array, ColumnLike, read_all
from ...model.json_values import to_plain
from ...storage import FileInfo, Location
from ..account import Account

PICKLE_SUFFIXES = (".pkl", ".pickle", ".p", ".pt", ".pth", ".joblib", ".dill")


class FieldFile(ABC):
    """A file's fields by path: `obs/joints` in a group, `obs@unit` for an attribute, and "" if it holds one thing."""

    is_sequential = False  # A row is cheap only right after the row before it.

    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        self.location = location
        self.info = info
        self.account = account
        self.resources = ExitStack()  # Closed by whoever opened the file.

    @abstractmethod
    def names(self, path: str = "") -> list[str]:
        """The field at a path and all below it, in the file's order. Empty if there is none."""

    def choices(self, path: str) -> list[str]:
        """The fields below a path that a pattern chooses from."""
        return self.names(path)

    def groups(self, path: str) -> list[str]:
        """The last part of each group directly below a path."""
        inside = (name.removeprefix(path).lstrip("/").replace("@", "/") for name in self.names(path))
        return list(dict.fromkeys(name.partition("/")[0] for name in inside if name.find("/") > 0))

    @abstractmethod
    def count(self, name: str) -> int | None:
        """A field's rows. None for a single value."""

    @abstractmethod
    def rows(self, name: str, span: range) -> ColumnLike:
        """Some rows of a field. Large ones are read later, and last until the file is closed."""

    def value(self, name: str) -> object:
        """A field that has no rows, as something that `to_plain` takes."""
        raise NotImplementedError

    def whole(self, name: str) -> Array:
        """A small field at once, with or without rows."""
        count = self.count(name)
        if count is None:
            return np.asarray(self.value(name))
        return np.asanyarray(read_all(self.rows(name, range(count))))

    def plain(self, name: str) -> object:
        """A small field as metadata."""
        if self.count(name) is None:
            return to_plain(self.value(name))
        return to_plain(self.whole(name))

    def decoded_bytes(self) -> int:
        """Roughly what reading every field handles."""
        return self.info.size

    def times(self, name: str) -> Array | None:
        """The time of each row, in a kind of file that has a clock of its own."""
        return None

    def absent(self, name: str, span: range) -> list[str]:
        """What some rows lack, for `Source.absent_parts`."""
        return []


def below(names: Iterable[str], path: str) -> list[str]:
    """Those of the names that `FieldFile.names` gives for a path."""
    return [name for name in names if not path or name == path or name.startswith((f"{path}/", f"{path}@"))]


def pickle_refusal(file: Location, what: str) -> SourceError:
    return bad_content(
        file,
        f"{what} is a pickle, which is never loaded because it can run any code",
        "If you trust it, load it in Python yourself, and save plain arrays with `numpy.savez` or add its episodes "
        "with `rollmill.Writer`.",
    )
