"""Between batches and lists of samples, and samples in forms that PyTorch's default collation takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from ..errors import UsageError
from ..model.json_values import to_json
from ..model.schema import is_under
from .sampling.fields import METADATA
from .sampling.samples import SampleBatch

PRESENT = "present/"


def stacked(samples: Sequence[Any]) -> Any:
    """A batch of whatever a transform returned. What is not arrays of one shape stays a list."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: stacked([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(stacked, zip(*samples, strict=True)))
    if isinstance(first, int | float) or hasattr(first, "__array__"):
        arrays = list(map(np.asanyarray, samples))
        if len({array.shape for array in arrays}) == 1:
            if any(map(np.ma.isMaskedArray, arrays)):
                return np.ma.stack(arrays)
            return np.stack(arrays)
    return list(samples)


def separated(batch: Any, count: int, where: str = "the batch") -> Sequence[Any]:
    """The samples of a batch, which a batch transform may have nested in dicts and tuples."""
    if isinstance(batch, Mapping):
        parts = [separated(values, count, repr(key)) for key, values in batch.items()]
        return [dict(zip(batch, each, strict=True)) for each in zip(*parts, strict=True)] or [{}] * count
    if isinstance(batch, tuple):
        return list(zip(*(separated(values, count, where) for values in batch), strict=True))
    if not isinstance(batch, Sized) or getattr(batch, "ndim", 1) == 0 or len(batch) != count:
        raise UsageError(
            f"Expected batch_transform to give {where} an entry for each of {count} samples, found {batch!r:.80}. "
            "Only whole batches can hold other values: index with a list, or use a stream."
        )
    samples: Any = batch
    return samples  # type: ignore[no-any-return]


def with_presence(batch: SampleBatch, keys: Iterable[str]) -> SampleBatch:
    """The batch with `present/<key>` beside each of these, as tensors have no gaps."""
    for key in keys:
        values = batch.get(key)
        if isinstance(values, np.ndarray):
            batch[PRESENT + key] = ~np.ma.getmaskarray(values)
        elif isinstance(values, list) and is_under(key, METADATA):
            batch[PRESENT + key] = np.array([value is not None for value in values])
    return batch


def without_gaps(values: Any) -> Any:
    """A masked array as a plain one, with zeros or empty text in its gaps."""
    if not np.ma.isMaskedArray(values):
        return values
    if values.dtype == object:
        return values.filled(b"")
    return values.filled(np.zeros(1, values.dtype)[0])


def collatable(samples: Sequence[Any]) -> Sequence[Any]:
    """Samples whose text is in lists, whose gaps are filled, and whose metadata is of one type for each key."""
    if not samples or not all(isinstance(sample, dict) for sample in samples):
        return samples
    for key in samples[0]:
        values = [without_gaps(sample.get(key)) for sample in samples]
        if isinstance(values[0], np.ndarray):
            if values[0].dtype.kind in "OSU":
                values = [each.tolist() for each in values]
        elif isinstance(key, str) and is_under(key, METADATA):
            values = _of_one_type(values)
        for sample, value in zip(samples, values, strict=True):
            sample[key] = value
    return samples


def _of_one_type(values: list[Any]) -> list[Any]:
    """Texts stay texts and numbers numbers, with an empty one for None. Anything else becomes JSON."""
    kinds = {type(value) for value in values} - {type(None)}
    if kinds <= {str}:
        return [value or "" for value in values]
    for kind, allowed in ((bool, {bool}), (int, {int}), (float, {int, float})):
        if kinds <= allowed:
            return [kind(value or 0) for value in values]
    return list(map(to_json, values))
