"""What S3, GCS and Azure share: flat listings in pages, and a choice of credentials."""

from __future__ import annotations

import email.utils
import itertools
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...errors import MissingFileError
from ...options import StorageOptions
from .. import failures
from ..store import FileInfo, Store
from .generic import unusable

T = TypeVar("T")

OWN, ANONYMOUS = "own", "anonymous"
PAGE_NAMES = 1000
_FRESH_DATE_SECONDS = 10


class ListingPage(NamedTuple):
    entries: list[FileInfo]  # Named by their whole keys. That of a folder ends with a slash.
    token: str | None  # For the next page, if there is one.
    date: str  # As HTTP writes it, if the server told it.


class ListingQuery(NamedTuple):
    bucket: str
    prefix: str
    is_flat: bool = True
    after: str = ""  # A key. The server need not leave out those up to it.
    limit: int = PAGE_NAMES
    token: str | None = None


class BucketStore(Store):
    """Objects under keys. A folder is there while some key starts with its name and a slash."""

    can_create = True

    def __init__(self, scheme: str, options: StorageOptions) -> None:
        super().__init__(scheme, options)
        self._clients: dict[str, Any] = {}
        self._connecting = threading.Lock()
        self._login: str | None = None  # The last that worked.
        self._date = "", -float(_FRESH_DATE_SECONDS)  # In the last listing, and when that came.

    def logins(self) -> list[str]:
        """The names of the credentials to try, the best first."""
        return [OWN, ANONYMOUS]

    @abstractmethod
    def connect(self, login: str) -> Any:
        """A client that makes one try of each request: one layer of retries keeps the patience predictable."""

    @abstractmethod
    def page(self, client: Any, query: ListingQuery) -> ListingPage: ...

    @abstractmethod
    def head(self, client: Any, path: str) -> FileInfo:
        """The object under exactly this key."""

    @abstractmethod
    def put(self, client: Any, path: str, data: bytes, *, exclusive: bool) -> None: ...

    def split(self, path: str) -> tuple[str, str]:
        bucket, _, key = path.partition("/")
        return bucket, key

    def client(self, login: str) -> Any:
        with self._connecting:
            if login not in self._clients:
                try:
                    self._clients[login] = self.connect(login)
                except (ValueError, TypeError) as error:
                    raise unusable(self.scheme, error) from error
            return self._clients[login]

    def ask(self, action: str, path: str, call: Callable[[Any], T]) -> T:
        return self.request(action, path, lambda: self._with_any_login(call))

    def _with_any_login(self, call: Callable[[Any], T]) -> T:
        """Nobody is anonymous who has credentials. Where all fail, the error is that of the first that were there."""
        refusals: list[Exception] = []
        for login in sorted(self.logins(), key=lambda login: login != self._login):
            if login == ANONYMOUS and refusals:
                break
            try:
                result = call(self.client(login))
            except Exception as error:
                if failures.lacks_credentials(error) or self.may_have_expired(error):
                    self._clients.pop(login, None)  # The next looks for them again.
                elif not failures.is_denied(error) or failures.is_withheld(error):
                    self._login = login
                    raise
                if login != ANONYMOUS and not failures.lacks_credentials(error):
                    refusals.append(error)
            else:
                self._login = login
                return result
        self._login = None
        if not refusals:
            raise failures.NoCredentials
        if self.may_have_expired(refusals[0]):  # Their file may have been renewed since it was read.
            try:
                return call(self.client(OWN))
            except Exception as error:
                if not failures.lacks_credentials(error):
                    raise
        raise refusals[0]

    def access(self, path: str) -> str:
        who = f"{self._login} credentials"
        if self.is_anonymous():
            who = "no credentials"
        return f"{who}, at {self.endpoint(path)}"

    def is_anonymous(self) -> bool:
        return self._login == ANONYMOUS or bool(self.options.get("anon"))

    def may_have_expired(self, error: Exception) -> bool:
        return failures.has_expired(error)

    def _list(self, path: str, *, is_flat: bool = True, after: str = "", limit: int = PAGE_NAMES) -> Iterator[FileInfo]:
        """What lies below a folder, named from there. A name that ends with a slash is a folder or its marker."""
        bucket, prefix = self.split(f"{path}/")
        query = ListingQuery(bucket, prefix, is_flat, after and prefix + after, limit)
        while True:
            page = self.ask("list", path, lambda client, query=query: self.page(client, query))  # type: ignore[misc]
            self._date = page.date, time.monotonic()
            for entry in page.entries:
                name = entry.name.removeprefix(prefix)
                if name > after or not after:
                    yield FileInfo(name, entry.is_folder, entry.size, entry.version, entry.modified)
            if not page.token:
                return
            query = query._replace(token=page.token, limit=PAGE_NAMES)

    def info(self, path: str) -> FileInfo | None:
        if self.split(path)[1]:
            try:
                return self.ask("look at", path, lambda client: self.head(client, path))
            except MissingFileError:
                pass
        if next(self._list(path, is_flat=False, limit=1), None) or not self.split(path)[1]:
            return FileInfo("", True)
        return None

    def children(self, path: str) -> list[FileInfo]:
        found = {}
        for entry in self._list(path, is_flat=False):
            name = entry.name.rstrip("/")
            if entry.is_folder:
                found[name] = FileInfo(name, True)
            else:
                found[name] = entry
        return [info for name, info in found.items() if name not in ("", ".", "..")]

    def files(self, path: str) -> Iterator[FileInfo]:
        return (entry for entry in self._list(path) if not entry.is_folder)

    def files_after(self, path: str, name: str, limit: int) -> list[FileInfo] | None:
        files = (entry for entry in self._list(path, after=name, limit=limit + 1) if not entry.is_folder)
        return list(itertools.islice(files, limit))

    def time(self, path: str) -> float | None:
        """Just after a listing, this costs no request."""
        if time.monotonic() - self._date[1] > _FRESH_DATE_SECONDS:
            next(self._list(path, limit=1), None)
        date, received = self._date
        if not date:
            return None
        return email.utils.parsedate_to_datetime(date).timestamp() + time.monotonic() - received

    def write(self, path: str, data: bytes) -> None:
        self.ask("write", path, lambda client: self.put(client, path, data, exclusive=False))

    def create(self, path: str, data: bytes) -> bool:
        def put(client: Any) -> bool:
            return failures.unless_it_exists(lambda: self.put(client, path, data, exclusive=True))

        return self.ask("write", path, put)


def file_part(file: Path, start: int, size: int) -> bytes:
    with failures.explained("read", file), file.open("rb") as stream:
        stream.seek(start)
        return stream.read(size)


def listed_object(key: str, size: int, tag: str, modified: float, *, is_folder: bool = False) -> FileInfo:
    """Tools mark an empty folder with an object whose key ends with a slash."""
    return FileInfo(key, is_folder or key.endswith("/"), size, f"{size}:{tag}".replace('"', ""), modified)
