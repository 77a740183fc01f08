"""Parts of a corpus's files, kept in memory so that reading them takes no request."""

from __future__ import annotations

import bisect


class HeldBytes:
    """Ranges of files, by each file's path."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[list[int], list[bytearray]]] = {}

    def reserve(self, path: str, start: int, stop: int) -> memoryview:
        """Room for a range of a file, which must lie after those that it has already."""
        starts, blocks = self._files.setdefault(path, ([], []))
        starts.append(start)
        blocks.append(bytearray(stop - start))
        return memoryview(blocks[-1])

    def find(self, path: str, start: int, stop: int) -> memoryview | None:
        starts, blocks = self._files.get(path, ((), ()))
        number = bisect.bisect_right(starts, start) - 1
        if number < 0 or stop > starts[number] + len(blocks[number]):
            return None
        return memoryview(blocks[number])[start - starts[number] : stop - starts[number]]
