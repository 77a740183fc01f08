"""A batch of environments that is one simulator, which is reset as a whole and then resets its slots by itself."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ...capture.copying import Copier
from ...capture.episode_buffer import check_renders
from ...capture.rules import Warn
from ...capture.vector.block import VectorBlock
from ...capture.vector_rows import on_host
from ...errors import UserCodeError
from ..seeds import Seeds, seed_global_generators
from ..vec_env import VecEnvAdapter, is_vec_env
from ..vector import VectorObserver, attribute_of, is_batched, is_from, single_spaces
from .script import TaskScript
from .separate_envs import USER_ERRORS, ignored_seed, is_same


class BatchedEnv:
    """The simulator of a vectorized run."""

    def __init__(self, script: TaskScript, warn: Warn) -> None:
        self.recipe, self._render, self._warn = script.env, script.render, warn
        seed_global_generators(Seeds(script.seed, "environment")[-1])
        self.env = self._checked(script.env.make_vector())
        self.spaces = single_spaces(self.env)
        if script.render:
            check_renders(self.env)
        self._observe()
        self.observations: Any = None

    def _checked(self, env: Any) -> Any:
        name, width = self.recipe.name, self.recipe.num_envs
        if is_vec_env(env):
            env = VecEnvAdapter(env)
        if not is_batched(env):
            raise UserCodeError(
                f"With --vectorized, expected {name!r} and its wrappers to give a vector environment, found a "
                f"{type(env).__name__}. Return one of `num_envs` environments, or leave that option out."
            )
        found = attribute_of(env, "num_envs")
        if found != width:
            raise UserCodeError(f"{name!r} was asked for num_envs={width}, but gave {found}. Pass that argument on.")
        if is_from(env, "ale_py") and attribute_of(env, "batch_size", width) != width:
            raise UserCodeError(f"{name!r} answers in batches that depend on timing. Leave its batch_size out.")
        if isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory:
            raise UserCodeError(f"Without shared memory, {name!r} would reset some slots twice. Turn that on.")
        return env

    def _observe(self) -> None:
        self.observer = VectorObserver(self.env, None, lambda block: None, self._warn, render=self._render)

    def check_seed(self, script: TaskScript, first: int) -> None:
        seen = []
        for _ in range(2):
            self.reset(script, first, lambda block: None)
            seen.append(Copier().copy(on_host(self.observations)))
        if not is_same(*seen):
            self._warn(f"seed of {self.recipe.name}", ignored_seed(self.recipe.name))

    def reset(self, script: TaskScript, first: int, hand_on: Callable[[VectorBlock], object]) -> None:
        """Begin the block whose first episode has this number. Where slots take seeds of their own, they get them."""
        seed: Any = script.start(first).env_seed
        seed_global_generators(seed)
        is_ale, is_envpool = is_from(self.env, "ale_py"), is_from(self.env, "envpool")
        if is_ale or is_envpool or isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            seed = [script.start(first + slot).env_seed for slot in range(self.observer.size)]
        keywords = {"seed": seed}
        if is_ale:
            keywords["seed"] = np.array(seed)
        if is_envpool:
            self._remake_pool(keywords.pop("seed"))
        if script.task.options:
            keywords["options"] = copy.deepcopy(dict(script.task.options))
        self.observer.start_over(hand_on)
        self.observations = self.observer.reset(**keywords)[0]

    def _remake_pool(self, seeds: list[int]) -> None:
        """EnvPool takes seeds only as it is made. The new pool steps all slots together, whatever the old one did."""
        old = self.env.unwrapped
        config = old.spec.config._replace(env_seed=seeds, batch_size=len(seeds))
        pool = type(old)(type(old.spec)(config))
        vars(pool).update({name: value for name, value in vars(old).items() if name.startswith("_render")})
        if self.env is old:
            self.env = pool
        else:
            wrapper = self.env
            while wrapper.env is not old:
                wrapper = wrapper.env
            wrapper.env = pool
        old.close()
        self._observe()

    def step(self, actions: Any, extras: Any, *, is_last: bool) -> None:
        """With `is_last`, the episodes in play are truncated."""
        observer = self.observer
        self.observations = observer.step(_like(self.observations, actions), extras=extras, truncates=is_last)[0]
        if observer.tracker.judge.mode is AutoresetMode.DISABLED and not is_last:
            ended = observer.tracker.rows < 0
            if ended.any():
                self.observations = observer.reset(options=self._selecting(ended))[0]

    def _selecting(self, slots: Any) -> dict[str, Any]:
        is_mani_skill = attribute_of(self.env, "auto_reset") is not None or not isinstance(self.env, VectorEnv)
        if is_mani_skill:
            return {"env_idx": _like(self.observations, np.flatnonzero(slots))}
        return {"reset_mask": slots}

    def close(self) -> None:
        with contextlib.suppress(*USER_ERRORS):
            self.env.close()


def _like(observations: Any, values: Any) -> Any:
    """A simulator that gives torch tensors takes nothing else."""
    torch = sys.modules.get("torch")
    if torch is None:
        return values
    while isinstance(observations, dict) and observations:
        observations = next(iter(observations.values()))
    if isinstance(values, dict):
        return {key: _like(observations, member) for key, member in values.items()}
    if isinstance(observations, torch.Tensor) and isinstance(values, np.ndarray):
        return torch.as_tensor(values, device=observations.device)
    return values
