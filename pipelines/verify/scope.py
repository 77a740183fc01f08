"""What a `verify` checks: everything, or what is new since a version with a sample of the rest."""

from __future__ import annotations

import bisect
import contextlib
import datetime
import json
import math
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ...operators.corpus.commits import dates
from ...operators.corpus.files.file_ref import FileRef
from ...operators.corpus.index import history
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.schemas import SHARDS
from ...operators.errors import CorpusError, NotFoundError, StorageError, UsageError
from ...operators.logs import logger_for
from ...operators.units import parse_duration

LAST = "last"
_BOOKMARK_FILE = ".verified"
_DEFAULT_SHARE, _DEFAULT_MOST = 1 / 30, 4
_LONGEST_UNCOMMITTED_MILLISECONDS = 86400 * 1000  # That a file is taken to wait for its commit.
_SAMPLE = re.compile(r"([0-9]{1,9})|([0-9]{1,3}(?:\.[0-9]{1,9})?)%")

_log = logger_for(__name__)


@dataclass(frozen=True)
class Bookmark:
    """Where the last `verify --since` that found nothing wrong ended."""

    version: int = -1  # All that was new up to it has been checked.
    shard: str = ""  # The last of its sample, and of its sample of index files.
    file: str = ""


@dataclass(frozen=True)
class Scope:
    """The shards and index files that one `verify --since` reads."""

    since: int  # The version, or -1 if everything is new.
    shards: set[str]
    files: list[FileRef]
    sampled: int
    bookmark: Bookmark


def read_bookmark(index: Index) -> Bookmark | None:
    try:
        noted = json.loads((index.store.root / _BOOKMARK_FILE).read(0, 4096))
        return Bookmark(int(noted["version"]), str(noted["shard"]), str(noted["file"]))
    except (StorageError, ValueError, KeyError, TypeError):
        return None


def keep_bookmark(index: Index, bookmark: Bookmark) -> None:
    try:
        (index.store.root / _BOOKMARK_FILE).write(json.dumps(asdict(bookmark)).encode())
    except StorageError as error:
        _log.info("The next sample is chosen by the date, as this one cannot be noted: %s", error)


def version_at(index: Index, since: int | str, bookmark: Bookmark | None) -> int:
    """The version that `since` means, or -1 for a time before the first."""
    text, newest = str(since), history.latest(index.store, index.snapshot)
    if re.fullmatch("[0-9]{1,18}", text) and int(text) <= newest.version:
        return int(text)
    if text in newest.tags:
        return newest.tags[text]
    if text == LAST:
        if bookmark is None or bookmark.version > newest.version:
            return -1
        return bookmark.version
    if text.isdigit():
        raise NotFoundError(f"{index.store.root} has no version {text:.80}: its newest is {newest.version}.")
    moment = _moment(index, text) * 10**6
    versions = range(index.snapshot.version + 1)
    return bisect.bisect_right(versions, moment, key=lambda each: history.load(index.store, each).committed_at) - 1


def _moment(index: Index, text: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.datetime.fromisoformat(text).timestamp()
    with contextlib.suppress(UsageError):
        return dates.present(index.store) - parse_duration(text)
    raise UsageError(
        f"Expected --since to be {LAST!r}, a version, a tag, an age such as 1d or a date such as 2026-03-01; "
        f"found {text!r:.80}. `rollmill log` lists the versions and tags."
    )


def sample_size(sample: int | str | None, count: int) -> int:
    if sample is None:
        return min(math.ceil(count * _DEFAULT_SHARE), _DEFAULT_MOST)
    match = _SAMPLE.fullmatch(str(sample).strip())
    if match is None:
        raise UsageError(f"Expected --sample to be a number of shards, or a share such as 5%; found {sample!r:.80}.")
    if match[1]:
        return min(int(match[1]), count)
    return min(math.ceil(count * float(match[2]) / 100), count)


def choose(index: Index, since: int, sample: int | str | None, bookmark: Bookmark | None) -> Scope:
    shards, files = set(_shard_ids(index)), {file.path: file for file in index.index_files()}
    old_shards, old_files = _held_by(index, since)
    last = bookmark or Bookmark()
    last_shard = last_file = None
    if bookmark is not None:
        last_shard, last_file = bookmark.shard, bookmark.file
    some_shards = _next_few(sorted(shards & old_shards), sample, last_shard)
    some_files = _next_few(sorted(files.keys() & old_files), sample, last_file)
    chosen = (shards - old_shards).union(some_shards)
    paths = (files.keys() - old_files).union(some_files, (part.file.path for part in index.parts_with_shards(chosen)))
    checked = last.version
    if since <= last.version:  # Otherwise what came between the two is still unchecked.
        checked = index.snapshot.version
    following = Bookmark(checked, [last.shard, *some_shards][-1], [last.file, *some_files][-1])
    return Scope(since, chosen, [files[path] for path in sorted(paths)], len(some_shards), following)


def _shard_ids(index: Index) -> list[str]:
    table = index.table(SHARDS)
    return [id for part in table.parts for id in table.column(part, "id").to_pylist()]


def _held_by(index: Index, version: int) -> tuple[set[str], set[str]]:
    """The shards and index files of an earlier version. Where `gc` has taken its lists, names tell what is older."""
    if version < 0:
        return set(), set()
    snapshot = history.load(index.store, version)
    with contextlib.suppress(CorpusError):
        earlier = Index(index.store, snapshot)
        return set(_shard_ids(earlier)), {file.path for file in earlier.index_files()}
    before = f"{max(0, snapshot.committed_at // 1000 - _LONGEST_UNCOMMITTED_MILLISECONDS):012x}"
    paths = [file.path for file in index.index_files()]
    return {id for id in _shard_ids(index) if id < before}, {p for p in paths if p.rpartition("/")[2] < before}


def _next_few(names: Sequence[str], sample: int | str | None, after: str | None) -> list[str]:
    """The names that follow the last sample's, round and round. With no such mark, the day chooses."""
    count = sample_size(sample, len(names))
    start = int(time.time() // 86400) * count
    if after is not None:
        start = bisect.bisect_right(names, after)
    return [names[(start + number) % len(names)] for number in range(count)]
