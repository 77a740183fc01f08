"""What each kind of store implements, and the behaviour that most kinds share."""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from ..errors import MissingFileError, StorageError
from ..options import StorageOptions
from ..shutdown import can_start_threads
from . import failures

T = TypeVar("T")
U = TypeVar("U")

PARALLEL_REQUESTS = 16
PARALLEL_SMALL_REQUESTS = 64
PATTERN = re.compile(r"[*?\[]")
HOME_ADVICE = "Use a disk, or an s3://, gs:// or az:// URL."

_stores: dict[tuple[int, str, str], Any] = {}


def in_parallel(request: Callable[[T], U], items: Iterable[T], at_once: int = PARALLEL_REQUESTS) -> list[U]:
    """Make requests side by side, to hide a store's latency."""
    items = list(items)
    if len(items) <= 1 or not can_start_threads():
        return [request(item) for item in items]
    context = contextvars.copy_context()  # It holds the caller's patience.
    with ThreadPoolExecutor(min(len(items), at_once)) as pool:
        return list(pool.map(lambda item: context.copy().run(request, item), items))


@dataclass(frozen=True)
class FileInfo:
    name: str  # Relative to the folder that was listed.
    is_folder: bool
    size: int = 0
    version: str = ""  # Changes when the content does.
    modified: float = 0.0  # Seconds since 1970, by the store's clock.


class Store(ABC):
    """One kind of store, with one set of options, in one process. `Location` is the way to it.

    A path is an address without its scheme, and is literal. Every request goes through `request`, so passing failures
    are retried and the others raise `StorageError`. The class methods make no request.
    """

    can_list: ClassVar[bool] = True  # Whether a listing can be relied on to show what is there.
    can_create: ClassVar[bool] = False  # Whether it has `create`, as the home of a corpus must.
    takes_commits: ClassVar[bool] = False  # Whether a whole folder is published at once, and never a single file.
    variables: ClassVar[tuple[str, ...]] = ()  # Of the environment. A client reads them once, and workers get them.
    login: ClassVar[tuple[str, ...]] = ()  # Those of them that are one set of credentials, never to be mixed.
    login_advice: ClassVar[str] = "Give them as storage options."

    def __init__(self, scheme: str, options: StorageOptions) -> None:
        self.scheme, self.options = scheme, options
        self._has_answered = False

    @classmethod
    def shared(cls, scheme: str, path: str, options: StorageOptions) -> Self:
        """This process's store for an address."""
        settings = [os.environ.get(name) for name in cls.variables]
        key = os.getpid(), scheme, repr((cls, sorted(options.items()), settings))
        if key not in _stores:
            _stores.setdefault(key, cls(scheme, options))
        store: Self = _stores[key]
        return store

    # Addresses

    @classmethod
    def parse(cls, scheme: str, path: str) -> tuple[str, str]:
        """The usual form of an address. One that cannot be used, as for want of a package, is refused."""
        return scheme, path.rstrip("/")

    @classmethod
    def shown(cls, scheme: str, path: str) -> str:
        """The address without secrets."""
        return failures.without_secrets(f"{scheme}://{path}")

    @classmethod
    def split_revision(cls, path: str) -> tuple[str, str | None]:
        """The path without its revision, and that revision, in a store that has any."""
        return path, None

    @classmethod
    def earlier_paths(cls, path: str, revision: str | None) -> list[str]:
        """The other forms in which the first release recorded a source."""
        return []

    @classmethod
    def to_path(cls, names: str) -> str:
        return names

    @classmethod
    def to_names(cls, path: str) -> str:
        return path

    # Workers

    @classmethod
    def for_workers(cls, addresses: str) -> dict[str, str]:
        """The variables that give another machine this one's access. `addresses` has those that it alone will use.

        Nothing names a file or a role of this machine: nodes have their own.
        """
        return {name: os.environ[name] for name in cls.variables if name in os.environ}

    @classmethod
    def displaced_by(cls, variables: Mapping[str, str]) -> dict[str, str | None]:
        """What a node must give up of its own settings to take these. None unsets a variable."""
        if variables.keys() & set(cls.login):
            return dict.fromkeys(cls.login)
        return {}

    @classmethod
    def knowledge(cls) -> Any:
        """What this process has learnt that workers should not ask the store again, for their `learn`."""
        return None

    @classmethod
    def learn(cls, knowledge: Any) -> None:
        """Take over what the driver's `knowledge` gave."""
        return

    @classmethod
    def look_for_waits(cls) -> None:
        """Find out whether the store is making workers wait, and tell `waits`. It never fails."""
        return

    # Requests

    def request(self, action: str, path: str, call: Callable[[], T]) -> T:
        """Make an idempotent request."""
        where = self.shown(self.scheme, path)
        result = failures.retrying(lambda: self.attempt(call), action, where, self._has_answered, self.login_advice)
        self._has_answered = True
        return result

    def attempt(self, call: Callable[[], T]) -> T:
        """One try of a request. A client's error that hides the store's answer becomes a `failures.Refusal` here."""
        return call()

    # Reading

    @abstractmethod
    def read(self, path: str, start: int, stop: int | None) -> bytes:
        """Bytes `start:stop` of a file, and no others. A range that starts at its end may be refused with 416."""

    @abstractmethod
    def info(self, path: str) -> FileInfo | None:
        """What is there, under any name."""

    @abstractmethod
    def children(self, path: str) -> list[FileInfo]:
        """The files and folders directly inside, in any order."""

    def files(self, path: str) -> Iterator[FileInfo]:
        for child in sorted(self.children(path), key=lambda child: child.name):
            inner = posixpath.join(path, self.to_path(child.name))
            if not child.is_folder:
                yield child
            elif not self.is_link(inner):
                yield from (replace(file, name=f"{child.name}/{file.name}") for file in self.files(inner))

    def is_link(self, path: str) -> bool:
        return False

    def files_after(self, path: str, name: str, limit: int) -> list[FileInfo] | None:
        """None where a listing cannot start at a name."""
        return None

    def glob(self, pattern: str) -> list[str]:
        """It lists only the folders on the way to a match."""
        parts = pattern.split("/")
        fixed = next((number for number, part in enumerate(parts) if PATTERN.search(part)), len(parts))
        paths = ["/".join(parts[:fixed])]
        for part in parts[fixed:]:
            found = in_parallel(lambda path, part=part: self._matches(path, part), paths)  # type: ignore[misc]
            paths = list(dict.fromkeys(path for matches in found for path in matches))
        return paths

    def _matches(self, folder: str, part: str) -> list[str]:
        if part == "**":
            names = {str(above) for file in self.files(folder) for above in Path(file.name).parents}
            return [posixpath.normpath(f"{folder}/{name}") for name in sorted(names)]
        return [f"{folder}/{child.name}" for child in self.children(folder) if fnmatch.fnmatchcase(child.name, part)]

    def pin(self, path: str) -> str:
        """The path of what is there now, for good, in a store that has revisions."""
        return path

    def expect_whole(self, path: str) -> None:  # noqa: B027
        """All of this file is about to be read, in parts."""

    def ping(self, path: str) -> None:
        """Fetch the first byte of a file, and not from memory."""
        self.read(path, 0, 1)

    def endpoint(self, path: str) -> str | None:
        return None

    def access(self, path: str) -> str:
        """In a few words and without secrets: as whom the last request was made."""
        return "those of the address and the storage options, if any"

    def time(self, path: str) -> float | None:
        """The store's own time in seconds since 1970, if it tells it. `path` is a folder."""
        return None

    # Writing

    def write(self, path: str, data: bytes) -> None:
        raise self.read_only(path)

    def upload(self, path: str, file: Path) -> None:
        raise self.read_only(path)

    def create(self, path: str, data: bytes) -> bool:
        raise self.no_home(path)

    def no_home(self, path: str) -> StorageError:
        """Most stores can only look first and write after, so that two writers could both win."""
        reason = "commits need a store that creates a file only if it is absent"
        return self.refusal("write a corpus at", path, reason, HOME_ADVICE)

    def copy(self, path: str, target: str) -> None:
        raise self.read_only(target)

    def move(self, path: str, target: str) -> None:
        self.copy(path, target)
        with contextlib.suppress(MissingFileError):  # After a lost reply.
            self.remove(path)

    def remove(self, path: str) -> None:
        """It may raise `MissingFileError`."""
        raise self.read_only(path)

    def prepare_commit(self, path: str) -> None:
        """In a store that `takes_commits`: make sure that one can be made at `path`, and start its repository."""
        raise self.read_only(path)

    def commit(self, path: str, folder: Path, message: str, *, base: str, remove: Sequence[str], progress: bool) -> str:
        """Publish a local folder's files and remove others, in one step that follows `base`. Returns the revision."""
        raise self.read_only(path)

    def tag(self, path: str, name: str, revision: str) -> None:
        """Make a tag name this revision, if `path` is the whole of a repository's main branch."""
        raise self.read_only(path)

    def read_only(self, path: str) -> StorageError:
        return self.refusal("write", path, "its store takes no single files", "Choose a disk or a bucket.")

    def refusal(self, action: str, path: str, reason: str, advice: str) -> StorageError:
        return failures.cannot(StorageError, action, self.shown(self.scheme, path), reason, advice)
