"""Files that keep each episode in a group of its own, as robomimic's and Minari's do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from ...errors import SourceError
from ...storage.ranges import ByteSpan
from ...storage.read_ahead import WINDOW_BYTES, LookAhead
from .file import Hdf5File, Link, is_group
from .values import decoded_bytes

NOWHERE = (0, 0)
_LARGEST_RATIO = 1000  # Of decoded to stored bytes.
_SMALL_GROUP_BYTES = 2**20


def extents(file: Hdf5File, links: Mapping[str, Link]) -> dict[str, ByteSpan]:
    """Where each member's bytes probably lie: from its header to the next one's, since writers append.

    They guide fetching and the size of tasks. A wrong guess costs time, never data.
    """
    starts = sorted({link.address for link in links.values() if link.address is not None})
    stops = dict(zip(starts, [*starts[1:], file.info.size], strict=False))
    spans = dict.fromkeys(links, NOWHERE)
    for name, link in links.items():
        if link.address is not None:
            spans[name] = link.address, stops[link.address]
    return spans


def estimate_sizes(file: Hdf5File, parent: str, spans: Mapping[str, ByteSpan]) -> dict[str, int]:
    """The decoded bytes of each group below `parent`, scaled from one of them so that the others stay unopened."""
    stored = {name: max(1, stop - start) for name, (start, stop) in spans.items()}
    if not stored:
        return {}
    sample = sorted(stored, key=stored.__getitem__)[len(stored) // 2]
    if stored[sample] <= _SMALL_GROUP_BYTES and len(stored) > 10:
        file.prefetch([spans[sample]])
    if max(stored.values()) > 100 * min(stored.values()):
        # Some headers lie side by side and away from their data, so only the sum means something.
        stored = dict.fromkeys(stored, sum(stored.values()) // len(stored))
    ratio = 1.0
    with suppress(SourceError):  # A damaged episode fails when it is read.
        group = file.get(f"{parent}/{sample}")
        if is_group(group):
            ratio = sum(map(decoded_bytes, file.datasets(group).values())) / stored[sample]
    ratio = min(max(ratio, 1), _LARGEST_RATIO)
    return {name: int(size * ratio) for name, size in stored.items()}


def fetching_ahead(file: Hdf5File, spans: Sequence[ByteSpan]) -> LookAhead[ByteSpan]:
    """Fetches small groups whole, and the headers of the others, whose columns fetch their own rows.

    HDF5 often puts a group's header before the last datasets of the group that it wrote earlier. So an extent is only
    worth fetching if the one before it in the file is wanted too.
    """
    stops = {stop for _, stop in spans}
    if file.stream:
        file.stream.wanted_until = max(stops, default=0)
    whole = {(start, stop) for start, stop in spans if start in stops and stop - start <= WINDOW_BYTES // 2}
    following = dict(pairwise(spans))

    def start(wanted: list[ByteSpan]) -> None:
        file.prefetch(span for span in wanted if span in whole)
        for span in (*wanted, following.get(wanted[-1])):
            if file.stream and span and span not in whole:
                file.stream.fetch_header(span[0])

    return LookAhead({span: span[1] - span[0] for span in spans}, start)
