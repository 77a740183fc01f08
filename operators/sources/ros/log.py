"""A log: one bag, one MCAP file, or all the parts of a ROS 2 folder."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import yaml

from ...containers.account import Account
from ...containers.documents import lookup, natural_order, read_text
from ...errors import bad_source
from ...storage import FileInfo, Location, ScratchFolder, open_file
from ...storage.lfs import refuse_lfs_pointer
from . import bag_file, mcap_file, sqlite_file
from .parts import ALL_TIME, LARGEST_RECORD, LogMessage, LogPart, Topic

LOG_NAME = re.compile(r"\.(bag(\.active)?|(mcap|db3)(\.zstd)?)$", re.IGNORECASE)
METADATA = "metadata.yaml"
_ZSTD = b"\x28\xb5\x2f\xfd"
_OPEN_PARTS = 2


class LogFiles(NamedTuple):
    """Names are paths below the source's folder."""

    name: str
    files: tuple[FileInfo, ...]  # With a ROS 2 folder's metadata.yaml and journals.


def find_logs(files: Iterable[FileInfo], top: str) -> list[LogFiles]:
    """The logs among the files of the folder named `top`, in natural order."""
    folders: dict[str, list[FileInfo]] = defaultdict(list)
    for file in sorted(files, key=lambda file: natural_order(file.name)):
        if not any(part.startswith(".") or part == "__MACOSX" for part in file.name.split("/")):
            folders[posixpath.dirname(file.name)].append(file)
    logs = []
    for folder, inside in folders.items():
        metadata = [file for file in inside if posixpath.basename(file.name) == METADATA]
        parts: dict[str, list[FileInfo]] = defaultdict(list)
        for file in inside:
            name = file.name.removesuffix("-wal")
            if not LOG_NAME.search(name) or (name != file.name and not file.size):
                continue
            stem = re.sub(r"_\d+$", "", LOG_NAME.sub("", posixpath.basename(name)))
            is_numbered = re.search(r"_\d+\.(mcap|db3)", name) and stem == posixpath.basename(folder or top)
            if ".bag" not in name[-11:] and (metadata or is_numbered):
                name = folder
            parts[name].append(file)
        if folder in parts:
            parts[folder] += metadata
        logs += [LogFiles(name, tuple(own)) for name, own in parts.items()]
    return sorted(logs, key=lambda log: natural_order(log.name))


class RobotLog:
    """Keeps the parts open that it used last. `spans` are the parts' log times, where an earlier look gave them."""

    def __init__(self, root: Location, files: LogFiles, account: Account) -> None:
        self.root, self.files, self.account = root, files, account
        self.spans: dict[str, tuple[int, int] | None] = {}
        self.torn: set[str] = set()
        self.metadata: dict[str, Any] = {}
        self.topics: dict[str, Topic] = {}  # Of the parts opened so far.
        self.opening_bytes = 0  # Of the dearest of them.
        self._open: dict[str, tuple[LogPart, ExitStack]] = {}
        self._by_name = {file.name: file for file in files.files}
        self._parts = [name for name in self._by_name if LOG_NAME.search(name)] or list(self._by_name)[:1]
        listing = posixpath.join(files.name, METADATA)
        if listing in self._by_name:
            self._read_metadata(root / listing)

    def _read_metadata(self, file: Location) -> None:
        try:
            about = lookup(yaml.load(read_text(file, "YAML"), yaml.BaseLoader), "rosbag2_bagfile_information")
        except yaml.YAMLError:
            about = None
        if not isinstance(about, dict) or not isinstance(about.get("relative_file_paths"), list):
            self.account.warn(f"{file} lists no parts, so the folder's files are taken in order.")
            return
        listed = [posixpath.join(self.files.name, posixpath.basename(path)) for path in about["relative_file_paths"]]
        for name in listed:
            if name not in self._by_name:
                raise bad_source(self.root / name, f"is listed in {METADATA}, and is not there", "Copy it again.")
        for name in sorted(set(self._parts) - set(listed)):
            self.account.warn(f"{name} is not listed in the {METADATA} beside it, and is left out.")
        self._parts = listed
        if isinstance(about.get("custom_data"), dict):
            self.metadata |= {key: value for key, value in about["custom_data"].items() if isinstance(value, str)}

    @contextmanager
    def first_part_only(self) -> Iterator[None]:
        parts, self._parts = self._parts, self._parts[:1]
        try:
            yield
        finally:
            self._parts = parts

    def parts(self, span: tuple[int, int] = ALL_TIME) -> Iterator[LogPart]:
        for name in self._parts:
            own = self.spans.get(name, ALL_TIME)
            if own and own[0] < span[1] and span[0] < own[1]:
                yield self._part(name)

    def messages(self, topics: Set[str], span: tuple[int, int] = ALL_TIME) -> Iterator[LogMessage]:
        """`topics` may shrink meanwhile."""
        for part in self.parts(span):
            for message in part.messages(topics, span):
                if message.data[:4] == _ZSTD and message.topic.encoding == "cdr":
                    message = LogMessage(message.topic, message.logged, _decompressed(message.data))
                yield message
            if not topics:
                return

    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for part in self.parts():
            for id, count in part.counts().items():
                counts[part.topics[id].name] += count
        return counts

    def span(self) -> tuple[int, int]:
        for name in self._parts:
            if name not in self.spans:
                self._part(name)
        spans = [span for span in self.spans.values() if span]
        if not spans:
            raise bad_source(self.root / self.files.name, "holds no whole message", "Copy it again, or remove it.")
        return min(span[0] for span in spans), max(span[1] for span in spans)

    def _part(self, name: str) -> LogPart:
        if name not in self._open:
            if len(self._open) == _OPEN_PARTS:
                self._open.pop(next(iter(self._open)))[1].close()
            with ExitStack() as resources:
                part = self._open_part(name, resources)
                resources.callback(part.close)
                self.spans[name] = part.span()
                self._open[name] = part, resources.pop_all()
            self.topics |= {topic.name: topic for topic in part.topics.values()}
            self.metadata |= {key: value for key, value in part.metadata.items() if key != "rosbag2"}
            self.opening_bytes = max(self.opening_bytes, part.opening_bytes)
            if part.is_torn:
                self.torn.add(name)
                self.account.warn(f"{name} is cut short, as by a power cut. All that is whole in it was read.")
        return self._open[name][0]

    def _open_part(self, name: str, resources: ExitStack) -> LogPart:
        location, size = self.root / name, self._by_name[name].size
        head = location.read(0, min(size, 256))
        refuse_lfs_pointer(location, head)
        journal = f"{name}-wal" in self._by_name
        is_copied = head.startswith(_ZSTD) or journal or (head.startswith(sqlite_file.MAGIC) and not location.is_local)
        is_copied = is_copied or bool(sqlite_file.torn_page_bytes(head, size))
        if is_copied:
            scratch = ScratchFolder()
            resources.callback(scratch.remove)
            path = scratch.path / posixpath.basename(name)
            _copy(location, str(path), unpack=head.startswith(_ZSTD))
            if journal:
                _copy(self.root / f"{name}-wal", f"{path}-wal", unpack=False)
            location, size = Location.parse(path), path.stat().st_size
            head = location.read(0, min(size, 256))
            size -= sqlite_file.torn_page_bytes(head, size)
            os.truncate(path, size)
        part: LogPart
        if head.startswith(bag_file.MAGIC):
            part = bag_file.BagPart(location, size)
        elif head.startswith(sqlite_file.MAGIC):
            part = sqlite_file.SqlitePart(self.root / name, location, size, journal)
        elif mcap_file.MAGIC.startswith(head[:8]) and (head or len(self._parts) > 1):  # A last part may be empty.
            part = mcap_file.McapPart(location, size)
        else:
            reason = f"starts with {head[:16]!r}; expected a ROS 1 bag of version 2.0, MCAP or SQLite"
            raise bad_source(self.root / name, reason, "Copy it again, or remove it.")
        if is_copied:
            part.is_lasting, part.opening_bytes = False, self._by_name[name].size
        return part

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()


def _decompressed(data: bytes | memoryview) -> bytes:
    import zstandard

    reader = zstandard.ZstdDecompressor().stream_reader(data)
    blocks = [reader.read(2**18)]
    while blocks[-1] and len(blocks) < LARGEST_RECORD >> 18:
        blocks.append(reader.read(2**18))
    return b"".join(blocks)


def _copy(source: Location, path: str, *, unpack: bool) -> None:
    import zstandard

    source.expect_whole()
    with open_file(source, 4 * 2**20) as file, open(path, "wb") as target:
        if unpack:
            zstandard.ZstdDecompressor().copy_stream(file, target)
        else:
            shutil.copyfileobj(file, target, 16 * 2**20)
