"""Taking a policy's batches apart, for separate environments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ..model.spaces import AnySpace
from .copying import is_tensor, to_numpy


def on_host(batch: Any) -> Any:
    """A batch with each tensor fetched once, rather than once for every row."""
    if type(batch) is np.ndarray:
        return batch
    if isinstance(batch, Mapping) or (hasattr(batch, "items") and hasattr(batch, "keys")):
        return {key: on_host(value) for key, value in batch.items()}
    if type(batch) is tuple:
        return tuple(map(on_host, batch))
    if is_tensor(batch):
        return to_numpy(batch)
    return batch


def row_of(batch: Any, slot: int, space: AnySpace | None) -> Any:
    """One environment's part of a batch. A list holds one value for each, even of a Dict or Tuple space."""
    if type(batch) is dict:
        members: Mapping[str, AnySpace] = {}
        if isinstance(space, spaces.Dict):
            members = space.spaces
        return {key: row_of(value, slot, members.get(key)) for key, value in batch.items()}
    if type(batch) is tuple and isinstance(space, spaces.Tuple):
        return tuple(row_of(value, slot, member) for value, member in zip(batch, space.spaces, strict=True))
    return batch[slot]
