"""Parts of a corpus's files, kept in memory so that reading them takes no request."""

from __future__ import annotations

import bisect

import numpy as np

from ...model.columns import Array

_MERGE_GAP_BYTES = 64 * 2**10


def merged(starts: Array, stops: Array) -> list[tuple[int, int]]:
    """Ascending ranges that cover the given ones. Those that overlap or lie near each other become one."""
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    breaks = np.flatnonzero(starts[1:] - stops[:-1] > _MERGE_GAP_BYTES)
    return list(zip(starts[np.append(0, breaks + 1)].tolist(), stops[np.append(breaks, -1)].tolist(), strict=True))


class HeldBytes:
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
