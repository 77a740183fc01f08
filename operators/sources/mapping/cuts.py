"""Cutting flat arrays into episodes, by flags, ids, offsets or lengths."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ...containers.account import Account, warn_of_single_steps
from ...errors import SourceError, bad_content
from ...long_lists import LazyList, PackedList
from ...model.columns import Array, read_all
from .files import BoundField

_ROWS_AT_ONCE = 2**20


def cut_rows(key: str, fields: Sequence[BoundField], rows: int, account: Account) -> Sequence[tuple[str, range]]:
    """Each episode's name and rows. `key` is the mapping's, and `rows` what the columns have in all."""
    if key == "ids":
        return _by_ids(fields[0], rows, account)
    if key in ("offsets", "lengths"):
        bounds = _listed_bounds(key, fields[0], rows, account)
    else:
        flagged = [
            first + np.flatnonzero(_flags(each, block)) for each in fields for first, block in _blocks(each, rows)
        ]
        edges = np.concatenate([np.zeros(0, np.int64), *flagged]) + (key == "ends")
        bounds = np.unique(np.concatenate([[0], edges, [rows]]))
    warn_of_single_steps(bounds, f"Check `{key}`: the rows may be shuffled.", account)
    count = len(bounds) - 1
    return LazyList(count, lambda: ((f"episode_{number}", run) for number, run in enumerate(_runs(bounds))))


def _runs(bounds: Array) -> Iterator[range]:
    return (range(start, stop) for start, stop in pairwise(map(int, bounds)))


def _blocks(field: BoundField, rows: int) -> Iterator[tuple[int, Array]]:
    if field.length != rows:
        found = "is one value" if field.length is None else f"has {field.length:,} rows"
        raise _refusal(field, f"{found}, and the columns have {rows:,}", "Expected one for each step.")
    for first in range(0, rows, _ROWS_AT_ONCE):
        values = np.asanyarray(read_all(field.file.rows(field.name, range(first, min(first + _ROWS_AT_ONCE, rows)))))
        if values.size != len(values):
            raise _refusal(field, f"has rows of the shape {values.shape[1:]}", "Expected one value a row.")
        yield first, values.reshape(-1)


def _flags(field: BoundField, values: Array) -> Array:
    if values.dtype.kind not in "biuf":
        raise _refusal(field, f"holds {values[:1].tolist()}", "Expected flags: true and false, or 1 and 0.")
    return np.asarray(np.ma.filled(values, 0) != 0)


def _by_ids(field: BoundField, rows: int, account: Account) -> Sequence[tuple[str, range]]:
    starts, last = [], None
    names: PackedList[str] = PackedList()
    for first, block in _blocks(field, rows):
        if np.ma.is_masked(block):
            raise _refusal(field, f"is empty in row {first + int(np.ma.getmask(block).argmax())}", "Fill it in.")
        places = np.flatnonzero(np.concatenate([[last != block[:1].tolist()], block[1:] != block[:-1]]))
        starts.append(first + places)
        names.extend(map(_name, block[places].tolist()))
        last = block[-1:].tolist()
    bounds = np.concatenate([*starts, [rows]])
    hashes = np.sort(np.fromiter(map(hash, names), np.int64))
    shared = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())  # Only these names need counting.

    def numbered() -> Iterator[str]:
        seen: Counter[str] = Counter()
        for name in names:
            if hash(name) in shared:
                seen[name] += 1
            yield name if seen[name] <= 1 else f"{name}~{seen[name]}"

    if shared and any(name != unique for name, unique in zip(names, numbered(), strict=True)):
        account.warn(f"Some values of {field.label!r} come again after others. Each run of rows is an episode.")
    return LazyList(len(names), lambda: zip(numbered(), _runs(bounds), strict=True))


def _name(id: object) -> str:
    if isinstance(id, float) and id.is_integer():
        return str(int(id))
    return str(id)


def _listed_bounds(key: str, field: BoundField, rows: int, account: Account) -> Array:
    """Offsets that begin with zero are where episodes start. Any others are where they end."""
    listed = field.file.whole(field.name).reshape(-1)
    if listed.dtype.kind not in "iuf" or (listed != np.trunc(listed)).any():
        raise _refusal(field, f"holds {listed[:5].tolist()}", "Expected whole numbers of rows.")
    bounds = listed.astype(np.float64)  # Sums of absurd lengths would overflow integers.
    if key == "lengths":
        bounds = np.append(0, np.cumsum(bounds))
    elif bounds[:1].tolist() != [0]:
        bounds = np.append(0, bounds)
    elif bounds[-1] < rows:
        bounds = np.append(bounds, rows)
    bounds = bounds.clip(-(2**53), 2**53).astype(np.int64)
    if (np.diff(bounds) < 0).any() or bounds[-1] > rows:
        found = f"gives the bounds {bounds[:5].tolist()} … {bounds[-1]:,}"
        raise _refusal(field, found, f"Expected them to rise to the {rows:,} rows of the columns.")
    if bounds[-1] < rows:
        account.warn(f"{rows - bounds[-1]:,} rows after the last episode of {field.label!r} are left out.")
    if key == "offsets" and bounds[-1] == rows - 1:
        account.warn(f"If {field.label!r} lists each episode's last row, every cut is one row early. Add 1 to it.")
    return bounds


def _refusal(field: BoundField, fault: str, advice: str) -> SourceError:
    return bad_content(field.file.location, f"{field.label!r} {fault}", advice)
