"""For formats that store each observation twice: once before its action, and once as the next one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..codecs.chunk import Bytes
from ..codecs.encoded import EncodedColumn
from ..codecs.video import VideoColumn
from ..containers.account import Account
from ..containers.bands import differing_rows
from ..errors import SourceError
from ..model.columns import Column, ColumnLike, LazyColumn, Values, as_column, concatenate


def with_final_row(
    seen: ColumnLike,
    following: ColumnLike,
    names: tuple[str, str],
    account: Account,
    refusal: Callable[[int], SourceError] | None = None,
) -> ColumnLike:
    """`seen` and the last row of `following`. What is encoded stays so; other rows are compared as they pass.

    A step at which they differ gets a warning, or the error that `refusal` makes for it.
    """
    first, second, steps = as_column(seen), as_column(following), len(seen)
    if (steps, first.type.shape) != (len(second), second.type.shape):
        raise SourceError(
            f"{names[0]!r} has {steps} rows of {first.type}, but {names[1]!r} has {len(second)} of {second.type}. "
            "Make them agree, or remove the second."
        )

    def compare(ours: Values, theirs: Values, first_step: int) -> None:
        if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
            return
        differs = differing_rows(ours, theirs)
        if not differs.any():
            return
        if refusal:
            raise refusal(first_step + int(differs.argmax()))
        account.warn(
            f"{names[1]!r} is not {names[0]!r} one step later, and only its last row is kept: the others are lost."
        )

    if not steps:
        return seen
    if type(seen) is np.ndarray and type(following) is np.ndarray:
        compare(seen[1:], following[:-1], 0)
        return np.concatenate([seen, following[-1:]])
    if first.type == second.type:
        encoded = _join_encoded(first, second)
        if encoded is not None:
            return encoded
    is_exact = first.codec is None and second.codec is None
    both = first.type
    if both != second.type:
        both = both.of(np.result_type(both.numpy_dtype, second.type.numpy_dtype), both.shape)

    def widened(values: Values) -> Values:
        if both.is_fixed_size:
            return np.asanyarray(values, both.numpy_dtype)
        return values

    def read(start: int, stop: int) -> Values:
        rows = first.read(start, stop)
        if is_exact:
            repeated = max(start, 1)  # Row 0 follows no step.
            compare(rows[repeated - start :], second.read(repeated - 1, stop - 1), repeated - 1)
        return widened(rows)

    last = LazyColumn(both, 1, lambda *_: widened(second.read(steps - 1, steps)), gaps=second.gaps)
    return concatenate([LazyColumn(both, steps, read, gaps=first.gaps), last])


def _join_encoded(first: Column, second: Column) -> Column | None:
    steps = len(first)
    if isinstance(first, VideoColumn) and isinstance(second, VideoColumn):
        return VideoColumn(first.type, first.clips + second.slice(steps - 1, steps).clips, first.codec)
    if not (isinstance(first, EncodedColumn) and isinstance(second, EncodedColumn) and first.codec == second.codec):
        return None

    def fetch(start: int, stop: int) -> Sequence[Bytes]:
        chunks = list(first.chunks(start, min(stop, steps)))
        if stop > steps:
            chunks += second.chunks(steps - 1, steps)
        return chunks

    return EncodedColumn(first.type, steps + 1, first.codec, fetch)
