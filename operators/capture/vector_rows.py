"""Taking a vector environment's batches apart."""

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


def info_of(infos: Any, slot: int, slots: int) -> dict[Any, Any]:
    """One environment's part of batched infos.

    A key counts only where its mask `_key` says so. A value that is no batch belongs to every environment.
    """
    if isinstance(infos, list):
        return dict(infos[slot])
    info = {}
    for key, value in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue  # It is a mask.
        mask = infos.get(f"_{key}")
        if mask is not None and not mask[slot]:
            continue
        if type(value) is dict:
            info[key] = info_of(value, slot, slots)
        elif (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) and len(value) == slots:
            info[key] = value[slot]
        else:
            info[key] = value
    return info
