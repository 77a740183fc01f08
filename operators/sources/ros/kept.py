"""Large messages between the pass over a log and the writing of its episode."""

from __future__ import annotations

import os
from array import array
from functools import cached_property
from typing import Any, BinaryIO

from ...storage import ScratchFolder
from .decoding import decode
from .parts import LogMessage, Topic


class KeptMessages:
    """Numbered messages. Those that lie unpacked in a local file stay there, and others wait below TMPDIR."""

    def __init__(self) -> None:
        self._homes: dict[tuple[str, Topic], int] = {}
        self._listed: list[tuple[str, Topic]] = []
        self._places = array("q")  # For each message: its home, offset, size and log time.
        self._file: BinaryIO | None = None
        self._spool: BinaryIO | None = None

    @cached_property
    def scratch(self) -> ScratchFolder:
        return ScratchFolder()

    def __len__(self) -> int:
        return len(self._places) // 4

    def add(self, message: LogMessage) -> None:
        place = message.place
        if place is None:
            if self._spool is None:
                self._spool = (self.scratch.path / "messages").open("wb")
            place = self._spool.name, self._spool.tell()
            self._spool.write(message.data)
        home = place[0], message.topic
        if home not in self._homes:
            self._homes[home] = len(self._listed)
            self._listed.append(home)
        self._places.extend((self._homes[home], place[1], len(message.data), message.logged))

    def decoded(self, number: int) -> Any:
        home, offset, size, logged = self._places[4 * number : 4 * number + 4]
        path, topic = self._listed[home]
        if self._spool:
            self._spool.flush()
        if self._file is None or self._file.name != path:
            if self._file:
                self._file.close()
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        return decode(LogMessage(topic, logged, memoryview(os.pread(self._file.fileno(), size, offset))))

    def close(self) -> None:
        for file in (self._file, self._spool):
            if file:
                file.close()
        if "scratch" in vars(self):
            self.scratch.remove()
