"""One file of a log, whatever its container, and the messages in it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import bad_source
from ...storage import Location

ALL_TIME = (0, 2**63 - 1)
LARGEST_RECORD = 2**30
_FETCH_BYTES = 32 * 2**20


class Topic(NamedTuple):
    """A topic as one file declares it."""

    name: str
    type: str
    encoding: str  # Of its messages: cdr, ros1, protobuf or json.
    definition: bytes


class LogMessage(NamedTuple):
    topic: Topic
    logged: int  # Nanoseconds, by the recorder's clock.
    data: bytes | memoryview
    place: tuple[str, int] | None = None  # The local file and the offset at which `data` lies as it is.


class LogPart(ABC):
    """Opening reads the index, or all of a file that has none."""

    def __init__(self, location: Location, size: int) -> None:
        self.location, self.size = location, size
        self.topics: dict[int, Topic] = {}
        self.metadata: dict[str, dict[str, str]] = {}
        self.is_torn = False
        self.is_lasting = location.is_local  # Whether messages can be read again from where they lie.
        self.opening_bytes = 0  # What opening it fetches, beyond an index.

    @abstractmethod
    def messages(self, topics: Set[str], span: tuple[int, int]) -> Iterator[LogMessage]:
        """Those logged from `span[0]` to before `span[1]`, in the file's order. `topics` may shrink meanwhile."""

    @abstractmethod
    def counts(self) -> Counter[int]:
        """The messages of each topic id."""

    @abstractmethod
    def span(self) -> tuple[int, int] | None:
        """From the first log time to just after the last. None without messages."""

    def close(self) -> None:  # noqa: B027
        pass


@dataclass
class LogChunk:
    start: int
    stop: int
    first: int  # Log times.
    last: int
    topics: Set[int]  # Empty if they are not known.


class ChunkedPart(LogPart):
    """A file of chunks, of which only those with the wanted times and topics are fetched."""

    def __init__(self, location: Location, size: int) -> None:
        super().__init__(location, size)
        self.chunks: list[LogChunk] = []
        self._counts: Counter[int] = Counter()

    @abstractmethod
    def unpack(self, data: memoryview) -> Iterator[tuple[int, int, memoryview, int | None]]:
        """A chunk's messages: topic id, log time, payload, and its offset in `data` unless that is compressed."""

    def counts(self) -> Counter[int]:
        return self._counts

    def span(self) -> tuple[int, int] | None:
        if not self.chunks:
            return None
        return min(chunk.first for chunk in self.chunks), max(chunk.last for chunk in self.chunks) + 1

    def index(self, start: int, data: memoryview) -> None:
        """Enter a chunk that no index lists."""
        found = [(id, logged) for id, logged, _, _ in self.unpack(data)]
        if found:
            ids, times = zip(*found, strict=True)
            self._counts.update(ids)
            self.chunks.append(LogChunk(start, start + len(data), min(times), max(times), set(ids)))

    def messages(self, topics: Set[str], span: tuple[int, int]) -> Iterator[LogMessage]:
        for chunk, data in self._fetch(topics, span):
            try:
                for id, logged, payload, offset in self.unpack(data):
                    topic = self.topics[id]
                    if topic.name in topics and span[0] <= logged < span[1]:
                        place = None
                        if self.is_lasting and offset is not None:
                            place = self.location.path, chunk.start + offset
                        yield LogMessage(topic, logged, payload, place)
            except MemoryError:
                raise
            except Exception as error:  # Each decompressor has errors of its own.
                reason = f"has a damaged chunk at byte {chunk.start:,} ({error})"
                raise bad_source(self.location, reason, "Copy it again.") from error

    def _fetch(self, topics: Set[str], span: tuple[int, int]) -> Iterator[tuple[LogChunk, memoryview]]:
        """From a bucket, ever more chunks at once, so that a reader who stops early has fetched little."""
        batch: list[LogChunk] = []
        waiting = fetched = 0
        for chunk in self.chunks:
            if chunk.last < span[0] or chunk.first >= span[1]:
                continue
            if chunk.topics and not any(self.topics[id].name in topics for id in chunk.topics):
                continue
            batch.append(chunk)
            waiting += chunk.stop - chunk.start
            if self.location.is_local or waiting > min(fetched // 4, _FETCH_BYTES):
                yield from self._read(batch)
                batch, waiting, fetched = [], 0, fetched + waiting
        yield from self._read(batch)

    def _read(self, chunks: list[LogChunk]) -> Iterator[tuple[LogChunk, memoryview]]:
        if chunks:
            yield from zip(chunks, self.location.read_ranges([(c.start, c.stop) for c in chunks]), strict=True)
