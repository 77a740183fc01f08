"""Large messages between the pass over a log and the writing of its episode."""

from __future__ import annotations

import os
from array import array
from functools import cached_property
from typing import Any, BinaryIO

from ...storage import ScratchFolder
from ...storage.ranges import ByteSpan
from .decoding import decode
from .parts import LogMessage, Topic

_NUMBERS = 6  # For each message: its home, offset, size and log time, and the start and stop of its payload.


class KeptMessages:
    """Numbered messages. Those that lie unpacked in a local file stay there, and others wait below TMPDIR."""

    def __init__(self) -> None:
        self._homes: dict[tuple[str, Topic], int] = {}
        self._listed: list[tuple[str, Topic]] = []
        self._places = array("q")
        self._file: BinaryIO | None = None
        self._spool: BinaryIO | None = None

    @cached_property
    def scratch(self) -> ScratchFolder:
        return ScratchFolder()

    def __len__(self) -> int:
        return len(self._places) // _NUMBERS

    def add(self, message: LogMessage, payload: ByteSpan | None = None) -> None:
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
        self._places.extend((self._homes[home], place[1], len(message.data), message.logged, *(payload or (0, 0))))

    def decoded(self, number: int) -> Any:
        home, offset, size, logged, _, _ = self._places[_NUMBERS * number : _NUMBERS * (number + 1)]
        return decode(LogMessage(self._listed[home][1], logged, memoryview(self._read(home, offset, size))))

    def payload(self, number: int) -> bytes:
        """The part of a message that `add` was told of, if any."""
        home, offset, _, _, start, stop = self._places[_NUMBERS * number : _NUMBERS * (number + 1)]
        return self._read(home, offset + start, stop - start)

    def _read(self, home: int, offset: int, size: int) -> bytes:
        path, _ = self._listed[home]
        if self._spool:
            self._spool.flush()
        if self._file is None or self._file.name != path:
            if self._file:
                self._file.close()
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        for file in (self._file, self._spool):
            if file:
                file.close()
        if "scratch" in vars(self):
            self.scratch.remove()
