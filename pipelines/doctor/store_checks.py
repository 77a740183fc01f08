"""Trying a store from one machine. Only a corpus or an empty place is written to, in hidden files that are removed."""

from __future__ import annotations

import itertools
import os
import secrets
import statistics
import time
from collections.abc import Callable, Iterator

from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index import history
from ...operators.errors import CorpusError, RollmillError, StorageError
from ...operators.storage import FileInfo, Location, clock, failures
from ...operators.storage.location import in_parallel
from ...operators.units import format_size
from ..reports.checking import MachineCheck
from .findings import compare_clock, fault, ok, warning

_RIVALS = 8
_PINGS = 5
_PARTS, _PART_BYTES = 4, 4 * 2**20
_FILES_LOOKED_AT = 200
_FAR_SECONDS = 0.1
_SLOW_BYTES_PER_SECOND = 10e6
_MOVE_CLOSER = "Run nearer to the store, such as in its region."


def is_for_writing(place: Location) -> bool:
    """Whether a job could write a corpus here. Anything else is a source."""
    if not place.store.can_create:
        return False
    try:
        history.latest_or_none(CorpusFiles(place))
    except CorpusError:
        return False
    return True


def check_store(place: Location, *, writes: bool) -> Iterator[MachineCheck]:
    """The checks end at the first request that fails, as the others would only repeat it."""
    try:
        info = place.info()
        if not info and not writes:
            place.pinned()  # It tells of an unknown repository or revision.
            raise failures.no_such_file(place)
        yield ok("credentials", place.store.access(place.path))
        if info and not info.is_folder:
            yield from _reading([(place, info)])
        elif writes:
            yield from _writing(place)
        else:
            yield from _reading_folder(place)
    except RollmillError as error:
        yield fault("access", str(error))


def _reading_folder(folder: Location) -> Iterator[MachineCheck]:
    if not folder.is_local:  # A disk tells its time only to a writer.
        yield from _clock(folder)
    files = sorted(itertools.islice(folder.files(), _FILES_LOOKED_AT), key=lambda file: -file.size)
    yield from _reading([(folder / file.name, file) for file in files[:_PARTS]])


def _writing(folder: Location) -> Iterator[MachineCheck]:
    stem = secrets.token_hex(8)
    contested, *parts = (folder / f".{stem}-{number}.tmp" for number in range(_PARTS + 1))
    try:
        race = _race(contested)
    except StorageError as error:
        is_read_only = failures.is_denied(error) or failures.lacks_credentials(error)
        if not is_read_only or history.newest_version(CorpusFiles(folder)) < 0:
            raise
        yield warning("create-if-absent", f"The corpus can be read, but not changed. {error}")
        yield from _reading_folder(folder)
        return
    try:
        yield race
        yield from _clock(folder)
        data = os.urandom(_PART_BYTES)
        seconds = _timed(lambda: in_parallel(lambda part: part.write(data), parts))
        yield _rate("write throughput", _PARTS * _PART_BYTES, seconds)
        yield from _reading([(part, FileInfo(part.name, False, _PART_BYTES)) for part in parts])
    finally:
        left = _remove([contested, *parts])
    if left:
        yield warning("removal", f"`gc` will not work, and {folder}/.{stem}-* are left for you to remove. {left}")


def _remove(files: list[Location]) -> StorageError | None:
    try:
        in_parallel(Location.remove, files)
    except StorageError as error:
        return error
    return None


def _race(file: Location) -> MachineCheck:
    winners = sum(in_parallel(lambda rival: file.create(bytes([rival])), range(_RIVALS)))
    if winners <= 1:  # After a lost reply, the winner does not know that it is.
        return ok("create-if-absent", f"one of {_RIVALS} rival writers won")
    return fault(
        "create-if-absent",
        f"{winners} of {_RIVALS} rival writers created the same file, so commits would overwrite each other. Keep the "
        "corpus in a store that has conditional writes, or upgrade this one.",
    )


def _clock(folder: Location) -> Iterator[MachineCheck]:
    theirs = clock.present(folder)
    if theirs is not None:
        yield compare_clock("store's clock", time.time() - theirs, "the store's")


def _reading(files: list[tuple[Location, FileInfo]]) -> Iterator[MachineCheck]:
    if not (files and files[0][1].size):
        return
    first = files[0][0]
    latency = statistics.median(_timed(lambda: first.store.ping(first.path)) for _ in range(_PINGS))
    found = f"{1000 * latency:.1f} ms a request"
    if latency < _FAR_SECONDS:
        yield ok("latency", found, latency)
    else:
        yield warning("latency", f"{found}. {_MOVE_CLOSER} For training, use a stream or a cache.", latency)
    spans = ((file, start) for file, info in files for start in range(0, info.size, _PART_BYTES))
    started = time.perf_counter()
    sizes = in_parallel(lambda at: len(at[0].read(at[1], at[1] + _PART_BYTES)), itertools.islice(spans, _PARTS))
    if sum(sizes) >= _PART_BYTES:  # Less would measure the latency again.
        yield _rate("read throughput", sum(sizes), time.perf_counter() - started)


def _rate(check: str, size: int, seconds: float) -> MachineCheck:
    rate = size / seconds
    found = f"{format_size(rate)}/s over {format_size(size)}"
    if rate >= _SLOW_BYTES_PER_SECOND:
        return ok(check, found, rate)
    return warning(check, f"{found}, which is less than one worker can use. {_MOVE_CLOSER}", rate)


def _timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
