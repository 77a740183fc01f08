"""The Hugging Face Hub: repositories that are read one commit at a time, under tight rate limits."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import posixpath
import re
import secrets
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from ...errors import ConflictError, MissingFileError, StorageError, UsageError
from ...extras import require
from ...options import StorageOptions
from .. import failures
from ..store import HOME_ADVICE, PATTERN, FileInfo, Store, in_parallel
from .hub_address import HubAddress, own_endpoint
from .hub_limits import RateLimit
from .hub_memory import HeldRanges, HubListing, OnceCache, PartKey, smallest

_SMALL_BYTES = 2**20  # Such a file is fetched whole, whatever part is asked for.
_LARGEST_WHOLE_BYTES = 64 * 2**20
_HANDED_OVER_BYTES = 16 * 2**20
_BRANCH_SECONDS = 60  # For how long a branch is taken to stay where it was, for a reader that has not pinned it.
_TIMEOUT_SECONDS = 30
_MOST_WAITS = 12  # For one request. Others who use the same account may take all of each new quota.
_COMMIT = re.compile(r"[0-9a-f]{40}")


class _Memory:
    def __init__(self) -> None:
        self.listings: OnceCache[tuple[str, str]] = OnceCache(256 * 2**20)  # By endpoint and pinned folder.
        self.contents: OnceCache[str] = OnceCache(128 * 2**20)  # By version.
        self.ranges = HeldRanges(64 * 2**20)
        self.last_download: tuple[HubStore, str] | None = None
        self.is_in_use = False


_memory = _Memory()
os.register_at_fork(after_in_child=_memory.__init__)  # type: ignore[misc]


class _Handover(NamedTuple):
    listings: dict[tuple[str, str], bytes]
    contents: dict[str, bytes]
    parts: dict[PartKey, bytes]


class HubStore(Store):
    """Each commit is listed once, and every look at it is answered from that listing."""

    takes_commits = True
    variables = ("HF_ENDPOINT", "HF_TOKEN")
    login_advice = "Log in with `hf auth login`, or set HF_TOKEN."

    def __init__(self, scheme: str, options: StorageOptions) -> None:
        super().__init__(scheme, options)
        self._endpoint = str(options.get("endpoint") or own_endpoint()).rstrip("/")
        self._api_limit, self._file_limit = RateLimit(), RateLimit()
        self._branches: dict[str, tuple[str, float]] = {}  # The commit of each, and when it was asked for.

    @classmethod
    def parse(cls, scheme: str, path: str) -> tuple[str, str]:
        require("huggingface_hub", extra="hub", purpose="Using the Hugging Face Hub")
        address = HubAddress.of(path.rstrip("/"))
        if address is None or not address.owner or PATTERN.search(address.owner):
            raise UsageError(f"Expected hf://datasets/OWNER/NAME[@REVISION][/FOLDER], found 'hf://{path}'.")
        _memory.is_in_use = True
        return "hf", address.path

    @classmethod
    def split_revision(cls, path: str) -> tuple[str, str | None]:
        address = _address(path)
        return address._replace(revision=None).path, address.revision

    @classmethod
    def earlier_paths(cls, path: str, revision: str | None) -> list[str]:
        """It kept the revision, as that was typed."""
        if revision is None:
            return []
        quoted = _address(path)._replace(revision=revision).path
        return [quoted, quoted.replace(f"@{quote(revision, safe='')}", f"@{revision}", 1)]

    @classmethod
    def for_workers(cls, addresses: str) -> dict[str, str]:
        """A token always goes with its endpoint. That of a login leaves this machine only for a job that needs it."""
        variables = super().for_workers(addresses)
        if _memory.is_in_use or re.search(r"hf://|(huggingface|hf)\.co/", addresses):
            require("huggingface_hub", extra="hub", purpose="Using the Hugging Face Hub")
            from huggingface_hub import get_token

            variables["HF_TOKEN"] = get_token() or ""
        if variables.get("HF_TOKEN"):
            return variables | {"HF_ENDPOINT": own_endpoint()}
        variables.pop("HF_TOKEN", None)
        return variables

    @classmethod
    def displaced_by(cls, variables: Mapping[str, str]) -> dict[str, str | None]:
        if variables.get("HF_ENDPOINT", own_endpoint()).rstrip("/") != own_endpoint():
            return {"HF_TOKEN": None, "ROLLMILL_LOGIN_ENDPOINT": own_endpoint()}
        return {}

    @classmethod
    def knowledge(cls) -> _Handover | None:
        if not _memory.is_in_use:
            return None
        contents = smallest(_memory.contents.items(), _HANDED_OVER_BYTES)
        return _Handover(_memory.listings.items(), contents, smallest(_memory.ranges.items(), _HANDED_OVER_BYTES))

    @classmethod
    def learn(cls, knowledge: _Handover) -> None:
        _memory.listings.update(knowledge.listings)
        _memory.contents.update(knowledge.contents)
        _memory.ranges.update(knowledge.parts)

    @classmethod
    def look_for_waits(cls) -> None:
        """Workers that wait send nothing, so the driver asks for the same quota."""
        if _memory.last_download is None:
            return
        store, path = _memory.last_download
        if not store._file_limit.seconds_to_wait():
            with contextlib.suppress(Exception):
                store._send(store._file_limit, "HEAD", path, follow_redirects=False, timeout=2)
                store._file_limit.seconds_to_wait()

    # Requests

    @property
    def _token(self) -> str | None:
        from huggingface_hub import get_token

        given = self.options.get("token", True)
        if isinstance(given, str):
            return given
        if not given or self.options.get("anon") or self._endpoint != own_endpoint():
            return None
        if os.environ.get("ROLLMILL_LOGIN_ENDPOINT", self._endpoint) != self._endpoint:  # A node's, for another Hub.
            return os.environ.get("HF_TOKEN")
        token: str | None = get_token()
        return token

    def _send(self, limit: RateLimit, method: str, path: str, span: str = "", **options: Any) -> Any:
        """The client drops the token when it is sent on to another host, as it is for large files."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers(token=self._token or False, library_name="rollmill")
        if span:
            headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        options = {"timeout": _TIMEOUT_SECONDS, "follow_redirects": True, **options}
        reply = get_session().request(method, self._endpoint + path, headers=headers, **options)
        told = [limit.note(each.headers, is_refusal=each.status_code == 429) for each in (*reply.history, reply)]
        reply.extensions["says_when"] = told[-1]
        return reply

    def _get(self, limit: RateLimit, path: str, span: str = "") -> Any:
        for _ in range(_MOST_WAITS):
            limit.take()
            reply = self._send(limit, "GET", path, span)
            if reply.status_code != 429 or not reply.extensions["says_when"]:
                break
        if reply.status_code >= 400:
            raise failures.Refusal(reply.status_code, reply.headers.get("X-Error-Code"))
        return reply

    def _ask(self, address: HubAddress, query: str) -> Any:
        try:
            return self.request("list", address.path, lambda: self._get(self._api_limit, query))
        except StorageError as error:
            status, code = failures.reply_of(error)
            if code == "RevisionNotFound":
                reason = f"{address.repo_id} has no branch, tag or commit {address.revision or 'main'!r}"
                raise _unknown(address, reason, "Check the part after the @.") from None
            if code == "RepoNotFound" or (status in (401, 404) and code is None):
                reason = "there is no such repository, or it is private"
                advice = f"Check its name. {self.login_advice}"
                if not address.kind:
                    advice = f"This names a model: a dataset would be hf://datasets/{address.repo_id}."
                raise _unknown(address, reason, advice) from None
            raise

    def _pages(self, address: HubAddress, query: str) -> Iterator[dict[str, Any]]:
        path = query.partition("?")[0]
        while True:
            reply = self._ask(address, query)
            yield from reply.json()
            if "next" not in reply.links:
                return
            query = f"{path}?{urlsplit(reply.links['next']['url']).query}"  # A mirror's link names another host.

    # Commits and their listings

    def _pinned(self, address: HubAddress, *, afresh: bool = False) -> HubAddress:
        revision = address.revision or str(self.options.get("revision") or "main")
        if _COMMIT.fullmatch(revision):
            return address._replace(revision=revision)
        query = f"{address.api}/revision/{quote(revision, safe='')}?expand=sha"
        commit, asked_at = self._branches.get(query, ("", 0))
        if afresh or not commit or time.monotonic() - asked_at > _BRANCH_SECONDS:
            commit = self._ask(address, query).json()["sha"]
            self._branches[query] = commit, time.monotonic()
        return address._replace(revision=commit)

    def _listing(self, address: HubAddress, folder: str = "") -> HubListing:
        """One that covers a pinned address. If there is none yet, `folder` is listed."""
        above = address.inner
        while True:
            packed = _memory.listings.get((self._endpoint, address._replace(inner=above).path))
            if packed is not None:
                return HubListing.unpack(packed)
            if not above:
                break
            above = posixpath.dirname(above)
        top = address._replace(inner=folder)
        return HubListing.unpack(_memory.listings.fetch((self._endpoint, top.path), lambda: self._list(top)))

    def _list(self, top: HubAddress) -> bytes:
        query = f"{top.api}/tree/{top.revision}/{quote(top.inner, safe='')}".rstrip("/")
        items = self._pages(top, f"{query}?recursive=true&expand=false")
        return HubListing.pack({item["path"]: (item["size"], item["oid"]) for item in items if item["type"] == "file"})

    def pin(self, path: str) -> str:
        address = _address(path)
        if not address.name:
            raise UsageError(
                f"hf://{path} names an owner. Name one repository, as hf://{path}/NAME, or all, as 'hf://{path}/*'."
            )
        if PATTERN.search(address.name):
            return path  # `glob` pins each match.
        address = self._pinned(address, afresh=True)
        folder = address.inner
        while PATTERN.search(folder):
            folder = posixpath.dirname(folder)
        while True:  # A repository may have millions of files, of which the source is a few.
            try:
                self._listing(address, folder)
                return address.path
            except MissingFileError as error:
                if not folder or failures.reply_of(error)[1] != "EntryNotFound":
                    raise
                folder = posixpath.dirname(folder)

    def _repositories(self, address: HubAddress) -> list[str]:
        query = f"/api/{address.kind or 'models'}?author={quote(address.owner)}&limit=1000"
        return sorted(item["id"].rpartition("/")[2] for item in self._pages(address, query))

    def glob(self, pattern: str) -> list[str]:
        address = _address(pattern)
        if not PATTERN.search(address.name):
            return super().glob(pattern)

        def search(name: str) -> list[str]:
            try:
                pinned = self.pin(address._replace(name=name).path)
            except MissingFileError:  # It lacks the revision.
                return []
            return [path for path in self.glob(pinned) if self.info(path)]

        names = [name for name in self._repositories(address) if fnmatch.fnmatchcase(name, address.name)]
        return [path for paths in in_parallel(search, names, 4) for path in paths]

    def info(self, path: str) -> FileInfo | None:
        address = _address(path)
        if not address.name:
            return FileInfo("", True)
        if PATTERN.search(address.name):
            return None
        address = self._pinned(address)
        return self._listing(address).info(address.inner)

    def children(self, path: str) -> list[FileInfo]:
        address = _address(path)
        if not address.name:
            return [FileInfo(name, True) for name in self._repositories(address)]
        if PATTERN.search(address.name):
            return []
        address = self._pinned(address)
        return self._listing(address).children(address.inner)

    def files(self, path: str) -> Iterator[FileInfo]:
        address = _address(path)
        if not address.name:
            return super().files(path)
        address = self._pinned(address)
        return self._listing(address).files(address.inner)

    def access(self, path: str) -> str:
        if self._token:
            return f"a token, at {self.endpoint(path)}"
        return f"no token, so the lower rate limit, at {self.endpoint(path)}. {self.login_advice}"

    def endpoint(self, path: str) -> str:
        return urlsplit(self._endpoint).netloc.rpartition("@")[2]

    # Files

    def read(self, path: str, start: int, stop: int | None) -> bytes:
        address, file = self._file(path)
        if stop is None or stop > file.size:
            stop = file.size
        if stop <= start:
            return b""
        data = _memory.contents.get(file.version)
        is_all = stop - start == file.size <= _LARGEST_WHOLE_BYTES and not _memory.ranges.has_any(file.version)
        if data is None and (is_all or file.size <= _SMALL_BYTES):
            data = self._whole(address, file)
        if data is None:
            return _memory.ranges.read(
                file.version, start, stop, lambda first, end: self._download(address, f"{first}-{end - 1}")
            )
        return data[start:stop]

    def ping(self, path: str) -> None:
        self._download(self._file(path)[0], "0-0")

    def expect_whole(self, path: str) -> None:
        address, file = self._file(path)
        if 0 < file.size <= _LARGEST_WHOLE_BYTES:
            self._whole(address, file)

    def _file(self, path: str) -> tuple[HubAddress, FileInfo]:
        file = self.info(path)
        if file is None or file.is_folder:
            raise failures.no_such_file(f"hf://{path}")
        return self._pinned(_address(path)), file

    def _whole(self, address: HubAddress, file: FileInfo) -> bytes:
        return _memory.contents.fetch(file.version, lambda: self._download(address, ""))

    def _download(self, address: HubAddress, span: str) -> bytes:
        _memory.last_download = self, address.download
        data: bytes = self.request(
            "read", address.path, lambda: self._get(self._file_limit, address.download, span).content
        )
        return data

    # Publishing

    @cached_property
    def _api(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(self._endpoint, token=self._token or False, library_name="rollmill")

    def read_only(self, path: str) -> StorageError:
        advice = "Write to a disk or a bucket. `rollmill export` publishes a dataset on the Hub."
        return self.refusal("write", path, "the Hub takes no single files", advice)

    def no_home(self, path: str) -> StorageError:
        advice = f"{HOME_ADVICE} `rollmill export` then publishes it on the Hub."
        return self.refusal("write a corpus at", path, "the Hub cannot hold a corpus that is written to", advice)

    def prepare_commit(self, path: str) -> None:
        address = _address(path)
        if address.kind != "datasets" or not address.name or PATTERN.search(address.name):
            raise UsageError(
                f"Expected hf://datasets/OWNER/NAME[@BRANCH][/FOLDER] to publish in, found 'hf://{path}'. "
                "For an export that is one file, add its name, as in hf://datasets/OWNER/NAME/demos.hdf5."
            )
        if self._token is None:
            raise self.refusal("publish to", path, "no credentials were found", self.login_advice)
        repo = {"repo_id": address.repo_id, "repo_type": "dataset", "exist_ok": True}
        private = self.options.get("private", True)
        self.request("publish to", path, lambda: self._api.create_repo(private=private, **repo))
        if address.revision not in (None, "main"):
            self.request("publish to", path, lambda: self._api.create_branch(branch=address.revision, **repo))
        self._pinned(address, afresh=True)

    def commit(self, path: str, folder: Path, message: str, *, base: str, remove: Sequence[str], progress: bool) -> str:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        address = _address(path)
        repo = {"repo_id": address.repo_id, "repo_type": "dataset"}
        mark = f"rollmill {secrets.token_hex(8)}"
        files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
        additions = [CommitOperationAdd(posixpath.join(address.inner, name), file) for name, file in files.items()]
        deletions = [CommitOperationDelete(posixpath.join(address.inner, name)) for name in remove if name not in files]

        def commit() -> str:
            """After a lost reply, the branch has moved on to our own commit."""
            head = self._pinned(address, afresh=True).revision
            if head != base:
                (last, *_) = self._ask(address, f"{address.api}/commits/{head}?limit=1").json()
                if mark in last.get("message", ""):
                    return str(head)
                raise ConflictError(f"hf://{path} got another commit meanwhile, so nothing was published. Run again.")
            options = {"commit_message": message, "commit_description": mark, "parent_commit": base}
            made = self._api.create_commit(
                operations=[*deletions, *additions], revision=address.revision, **options, **repo
            )
            return str(made.oid)

        with _upload_bars(visible=progress and sys.stderr.isatty()):
            revision = self.request("publish to", path, commit)
        self._branches.clear()
        return revision

    def tag(self, path: str, name: str, revision: str) -> None:
        from huggingface_hub.errors import RevisionNotFoundError

        address = _address(path)
        repo = {"repo_id": address.repo_id, "repo_type": "dataset"}
        if address.inner or address.revision not in (None, "main"):
            return
        with contextlib.suppress(MissingFileError):
            if self._pinned(address._replace(revision=name), afresh=True).revision == revision:
                return

        def move() -> None:
            with contextlib.suppress(RevisionNotFoundError):
                self._api.delete_tag(tag=name, **repo)
            self._api.create_tag(tag=name, revision=revision, **repo)

        self.request("tag", path, move)
        self._branches.clear()


@contextlib.contextmanager
def _upload_bars(*, visible: bool) -> Iterator[None]:
    """The client draws one for each file, even into a log, and has only a switch for the whole process."""
    from huggingface_hub import utils

    if visible or utils.are_progress_bars_disabled():
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()


def _address(path: str) -> HubAddress:
    return HubAddress.of(path) or HubAddress("", path)


def _unknown(address: HubAddress, reason: str, advice: str) -> StorageError:
    return failures.cannot(MissingFileError, "read", f"hf://{address.path}", reason, advice)
