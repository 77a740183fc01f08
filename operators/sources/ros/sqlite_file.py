"""The SQLite parts of ROS 2 bags, on a local disk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Set
from typing import Any
from urllib.parse import quote

from ...errors import bad_source
from ...storage import Location
from .parts import ALL_TIME, LogMessage, LogPart, Topic

MAGIC = b"SQLite format 3\0"


def _page_bytes(head: bytes) -> int:
    declared = int.from_bytes(head[16:18])
    if declared < 512:  # The largest is written as 1.
        return 2**16
    return declared


def torn_page_bytes(head: bytes, size: int) -> int:
    """What is there of a database's last page, if that is not all. SQLite would read the rest as zeros."""
    if not head.startswith(MAGIC):
        return 0
    return size % _page_bytes(head)


class SqlitePart(LogPart):
    """`file` is the part or a private copy of it, which `has_journal` if its `-wal` is beside it."""

    def __init__(self, location: Location, file: Location, size: int, has_journal: bool) -> None:
        import apsw

        super().__init__(location, size)
        head = file.read(0, min(size, 32))
        self.is_torn = _page_bytes(head) * int.from_bytes(head[28:32]) > size
        uri = f"file:{quote(file.path)}"
        if not has_journal:
            uri += "?immutable=1"
        self._database = apsw.Connection(uri, flags=apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI)
        try:
            # The first lets SQLite open a file that is shorter than its header says.
            self._database.execute("PRAGMA writable_schema = ON; PRAGMA trusted_schema = OFF")
            tables = {name for (name,) in self._rows("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not {"topics", "messages"} <= tables:
                raise bad_source(location, "lacks the tables `topics` and `messages` of a ROS 2 bag", "Check the file.")
            definitions = {}
            if "message_definitions" in tables:
                definitions = dict(self._rows("SELECT topic_type, encoded_message_definition FROM message_definitions"))
            for id, name, type, encoding in self._rows("SELECT id, name, type, serialization_format FROM topics"):
                self.topics[id] = Topic(name, type, encoding, definitions.get(type, "").encode())
        except BaseException:
            self.close()
            raise

    def _rows(self, query: str, *values: int) -> Iterator[Any]:
        import apsw

        try:
            yield from self._database.execute(query, values)
        except apsw.CorruptError as error:
            if not self.is_torn:
                raise bad_source(self.location, "is a damaged database", "Try `sqlite3 FILE .recover`.") from error

    def messages(self, topics: Set[str], span: tuple[int, int]) -> Iterator[LogMessage]:
        ids = ", ".join(str(int(id)) for id, topic in self.topics.items() if topic.name in topics)
        table = "messages"
        if self.is_torn or span == ALL_TIME:  # The index may lie in what is lost.
            table += " NOT INDEXED"
        query = f"SELECT topic_id, timestamp, data FROM {table} WHERE timestamp >= ? AND timestamp < ?"
        for id, logged, data in self._rows(f"{query} AND topic_id IN ({ids})", *span):
            if not topics:
                return
            if self.topics[id].name in topics:
                yield LogMessage(self.topics[id], logged, data)

    def counts(self) -> Counter[int]:
        return Counter(id for (id,) in self._rows("SELECT topic_id FROM messages NOT INDEXED"))

    def span(self) -> tuple[int, int] | None:
        query = "SELECT min(timestamp) FROM messages UNION ALL SELECT max(timestamp) FROM messages"
        if self.is_torn:
            query = "SELECT timestamp FROM messages NOT INDEXED"
        times = [time for (time,) in self._rows(query) if time is not None]
        if not times:
            return None
        return min(times), max(times) + 1

    def close(self) -> None:
        self._database.close(True)
