"""Cutting flat arrays into episodes, by flags, ids, offsets or lengths."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ...containers.account import Account
from ...errors import SourceError, bad_content
from ...model.columns import Array, read_all
from .files import BoundField

_ROWS_AT_ONCE = 2**20


def cut_rows(key: str, fields: Sequence[BoundField], rows: int, account: Account) -> dict[str, range]:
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
        bounds = np.unique([0, *edges, rows]).tolist()
    runs = {f"episode_{number}": range(start, stop) for number, (start, stop) in enumerate(pairwise(bounds))}
    single = sum(len(run) == 1 for run in runs.values())
    if single > max(2, len(runs) / 2):
        account.warn(f"{single:,} of {len(runs):,} episodes have one step. Check `{key}`: the rows may be shuffled.")
    return runs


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


def _by_ids(field: BoundField, rows: int, account: Account) -> dict[str, range]:
    starts: list[int] = []
    ids: list[object] = []
    for first, block in _blocks(field, rows):
        if np.ma.is_masked(block):
            raise _refusal(field, f"is empty in row {first + int(np.ma.getmask(block).argmax())}", "Fill it in.")
        places = np.flatnonzero(np.concatenate([[ids[-1:] != block[:1].tolist()], block[1:] != block[:-1]]))
        starts += (first + places).tolist()
        ids += block[places].tolist()
    runs = {}
    seen: Counter[str] = Counter()
    for id, (start, stop) in zip(ids, pairwise([*starts, rows]), strict=False):
        name = str(id)
        if isinstance(id, float) and id.is_integer():
            name = str(int(id))
        seen[name] += 1
        if seen[name] > 1:
            account.warn(f"Some values of {field.label!r} come again after others. Each run of rows is an episode.")
            name = f"{name}~{seen[name]}"
        runs[name] = range(start, stop)
    return runs


def _listed_bounds(key: str, field: BoundField, rows: int, account: Account) -> list[int]:
    """Offsets that begin with zero are where episodes start. Any others are where they end."""
    listed = field.file.whole(field.name).reshape(-1)
    if listed.dtype.kind not in "iuf" or (listed != np.trunc(listed)).any():
        raise _refusal(field, f"holds {listed[:5].tolist()}", "Expected whole numbers of rows.")
    bounds = [int(number) for number in listed.tolist()]
    if key == "lengths":
        bounds = [0, *np.cumsum(bounds).tolist()]
    elif bounds[:1] != [0]:
        bounds.insert(0, 0)
    elif bounds[-1] < rows:
        bounds.append(rows)
    if bounds != sorted(bounds) or bounds[-1] > rows:
        found = f"gives the bounds {bounds[:5]} … {bounds[-1]:,}"
        raise _refusal(field, found, f"Expected them to rise to the {rows:,} rows of the columns.")
    if bounds[-1] < rows:
        account.warn(f"{rows - bounds[-1]:,} rows after the last episode of {field.label!r} are left out.")
    if key == "offsets" and bounds[-1] == rows - 1:
        account.warn(f"If {field.label!r} lists each episode's last row, every cut is one row early. Add 1 to it.")
    return bounds


def _refusal(field: BoundField, fault: str, advice: str) -> SourceError:
    return bad_content(field.file.location, f"{field.label!r} {fault}", advice)
