"""Reaching inside Gymnasium's own vector environments, where they would lose or falsify what is to be recorded."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ..capture.copying import Copier
from ..errors import UsageError
from .recipe import AnyVectorEnv, describe_spec

T = TypeVar("T")
_Variables: TypeAlias = Mapping[str, Any]

_MAKE_VEC_ARGUMENTS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")


@dataclass(frozen=True)
class _InWorker:
    """Calls a function with the variables of an async worker, which offers no way to be handed its environment."""

    function: Callable[[_Variables], object]

    def __call__(self) -> object:
        return self.function(sys._getframe(1).f_locals)


def check_private_parts(base: AnyVectorEnv) -> None:
    """Refuse an environment that lacks what this module relies on. Call it before the rest."""
    if isinstance(base, SyncVectorEnv):
        missing = [name for name in ("_add_info", "envs") if not hasattr(base, name)]
    elif isinstance(base, AsyncVectorEnv):
        missing = [name for name in ("_add_info", "shared_memory") if not hasattr(base, name)]
        needed = ["env"]
        if not getattr(base, "shared_memory", True):
            needed.append("autoreset")
        variables = _in_each(base, list)[0]  # Raising in a worker would end it.
        missing += [f"its worker's variable {name}" for name in needed if name not in variables]
    else:
        return
    if missing:
        raise UsageError(
            f"Cannot record this {type(base).__name__} exactly: with Gymnasium {gymnasium.__version__} it lacks "
            f"{' and '.join(missing)}. Install a version of Gymnasium that rollmill's requirements allow and use its "
            "own worker, or wrap each sub-environment in a Recorder."
        )


def _in_each(base: AnyVectorEnv, function: Callable[[_Variables], T]) -> list[T]:
    """Call a function with the variables around each sub-environment, which is `env`. Native ones have none."""
    if isinstance(base, AsyncVectorEnv):
        base.set_attr("_rollmill_call", _InWorker(function))
        return list(base.call("_rollmill_call"))
    if isinstance(base, SyncVectorEnv):
        return [function({"env": env}) for env in base.envs]
    return []


def single_spec(env: AnyVectorEnv) -> dict[str, Any] | None:
    """The spec of one sub-environment, for making it alone."""
    specs = _in_each(env.unwrapped, _spec)
    if specs:
        return specs[0]
    spec = describe_spec(env.spec)
    if spec is not None:
        spec["max_episode_steps"] = spec["kwargs"].pop("max_episode_steps", spec["max_episode_steps"])
        spec["kwargs"] = {key: value for key, value in spec["kwargs"].items() if key not in _MAKE_VEC_ARGUMENTS}
    return spec


def _spec(variables: _Variables) -> dict[str, Any] | None:
    return describe_spec(variables["env"].spec)


def resetting_again(base: AnyVectorEnv) -> set[int]:
    """The slots whose next step is a reset, although they were just reset.

    Without shared memory, that happens to a worker that is reset by hand after its episode ended.
    """
    if not isinstance(base, AsyncVectorEnv) or base.shared_memory:
        return set()
    return {slot for slot, will in enumerate(_in_each(base, _will_reset)) if will}


def _will_reset(variables: _Variables) -> bool:
    return bool(variables["autoreset"])


class ExactInfos:
    """Sees each info before Gymnasium batches it, which casts all values to the type of the first: 0.7 to 0."""

    def __init__(self, base: AnyVectorEnv) -> None:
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


def protect_final_steps(base: AnyVectorEnv) -> None:
    """Have each episode's last step copied. In SAME_STEP mode Gymnasium resets first, which changes a reused array."""
    _in_each(base, _protect_one)


def _protect_one(variables: _Variables) -> None:
    copy_final_steps(variables["env"])


def copy_final_steps(env: Any) -> None:
    step = env.step

    def copying_step(action: object) -> Any:
        result = step(action)
        if not (result[2] or result[3]):
            return result
        return copy.deepcopy(result[0]), *result[1:4], _with_arrays_copied(result[4])

    env.step = copying_step


def _with_arrays_copied(info: object) -> object:
    if isinstance(info, dict):
        return {key: _with_arrays_copied(value) for key, value in info.items()}
    if isinstance(info, np.ndarray | list):
        return info.copy()
    return info
