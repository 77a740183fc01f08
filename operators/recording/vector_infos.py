"""Taking a vector environment's batches apart, and getting round two ways in which Gymnasium's lose data."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ..spaces import AnySpace
from .values import Copier, is_tensor, to_numpy


def on_host(batch: Any) -> Any:
    """A batch with each tensor fetched once, rather than once for every row."""
    if type(batch) is np.ndarray:
        return batch
    if isinstance(batch, Mapping) or (hasattr(batch, "items") and hasattr(batch, "keys")):
        return {key: on_host(value) for key, value in batch.items()}
    if type(batch) is tuple:
        return tuple(map(on_host, batch))
    return to_numpy(batch) if is_tensor(batch) else batch


def row_of(batch: Any, slot: int, space: AnySpace | None) -> Any:
    """One environment's part of a batch. A list holds one value for each, even of a Dict or Tuple space."""
    if type(batch) is dict:
        members = space.spaces if isinstance(space, spaces.Dict) else {}
        return {key: row_of(value, slot, members.get(key)) for key, value in batch.items()}
    if type(batch) is tuple and isinstance(space, spaces.Tuple):
        return tuple(row_of(value, slot, member) for value, member in zip(batch, space.spaces, strict=True))
    return batch[slot]


def info_of(infos: Any, slot: int, slots: int) -> dict[Any, Any]:
    """A key counts only where its mask `_key` says so. A value that is no batch belongs to every environment."""
    if isinstance(infos, list):
        return dict(infos[slot])
    info = {}
    for key, value in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_mask or ((mask := infos.get(f"_{key}")) is not None and not mask[slot]):
            continue
        if type(value) is dict:
            info[key] = info_of(value, slot, slots)
        else:
            is_batch = (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) and len(value) == slots
            info[key] = value[slot] if is_batch else value
    return info


class ExactInfos:
    """Sees each info before Gymnasium batches it, which casts all values to the type of the first: 0.7 to 0."""

    def __init__(self, base: Any) -> None:
        self.infos: dict[int, dict[Any, Any]] = {}
        self._copier = Copier()
        self._is_nested = False
        if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
            self._add_info, base._add_info = base._add_info, self._see  # type: ignore[method-assign]

    def _see(self, vector_infos: Any, env_info: Any, env_num: int) -> Any:
        if self._is_nested or not env_info:
            return self._add_info(vector_infos, env_info, env_num)
        self.infos.setdefault(env_num, {}).update(self._copier.copy(env_info))
        self._is_nested = True
        try:
            return self._add_info(vector_infos, env_info, env_num)
        finally:
            self._is_nested = False


def protect_final_steps(base: Any) -> None:
    """In SAME_STEP mode Gymnasium resets before it copies, so a reused array would show the next episode's start."""
    if isinstance(base, SyncVectorEnv):
        for env in base.envs:
            _copy_final_steps(env)
    elif isinstance(base, AsyncVectorEnv):
        base.set_attr("_copy_final_steps", _copy_in_worker)
        base.call("_copy_final_steps")


def _copy_in_worker() -> None:
    """Gymnasium's worker calls this. It offers no way to be handed the environment, which is in the caller's frame."""
    if isinstance(env := sys._getframe(1).f_locals.get("env"), Env):
        _copy_final_steps(env)


def _copy_final_steps(env: Any) -> None:
    step = env.step

    def copying_step(action: Any) -> Any:
        result = step(action)
        if not (result[2] or result[3]):
            return result
        return copy.deepcopy(result[0]), *result[1:4], _with_arrays_copied(result[4])

    env.step = copying_step


def _with_arrays_copied(info: Any) -> Any:
    if isinstance(info, dict):
        return {key: _with_arrays_copied(value) for key, value in info.items()}
    return info.copy() if isinstance(info, np.ndarray | list) else info
