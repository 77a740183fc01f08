"""A batch of environments that are each an object of their own, and are reset one by one."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ...capture.assembler import Warn
from ...capture.copying import Copier, Unstorable
from ...capture.episode_buffer import check_renders, with_extras
from ...model.spaces import AnySpace
from ..policies.hosted import EpisodeStart
from ..recipe import AnyEnv, EnvRecipe
from ..seeds import Seeds, seed_global_generators
from ..watchdog import Hung, Watchdog
from .script import TaskScript

USER_ERRORS = (Exception, SystemExit, Hung)  # Some simulators call `sys.exit` on an error.
_RESETS_COMPARED = 3


class SeparateEnvs:
    """An environment for each slot, made when it is first needed and kept until a task needs another."""

    def __init__(self, watchdog: Watchdog, warn: Warn) -> None:
        self._watchdog, self._warn = watchdog, warn
        self._envs: dict[int, tuple[EnvRecipe, AnyEnv]] = {}

    def env(self, slot: int, script: TaskScript) -> AnyEnv:
        if slot in self._envs and self._envs[slot][0] is not script.env:
            self.close(slot)
        if slot not in self._envs:
            # What is drawn on construction is then alike everywhere.
            seed_global_generators(Seeds(script.seed, "environment")[-1])
            with script.task.named_in_errors():
                self._envs[slot] = script.env, script.env.make()
            self._watchdog.beats += 1
            if script.render:
                check_renders(self._envs[slot][1])
        return self._envs[slot][1]

    def reset(self, slot: int, script: TaskScript, start: EpisodeStart, action_space: AnySpace) -> tuple[Any, Any]:
        env = self.env(slot, script)
        seed_global_generators(start.env_seed)
        action_space.seed(start.space_seed)
        if start.task.options:
            outcome = env.reset(seed=start.env_seed, options=copy.deepcopy(dict(start.task.options)))
        else:
            outcome = env.reset(seed=start.env_seed)
        if not isinstance(outcome, tuple | list) or len(outcome) != 2:  # An observation of two members would unpack.
            raise TypeError(f"expected reset to return (observation, info), found {outcome!r:.80}")
        observation, info = outcome
        self._watchdog.beats += 1
        if script.render:
            info = with_extras(info, env.render(), False)
        return observation, info

    def reset_and_check(
        self, slot: int, script: TaskScript, start: EpisodeStart, action_space: AnySpace
    ) -> tuple[Any, Any]:
        """`reset`, a few times over, with a warning unless the same seed gives the same observation."""
        seen = []
        for _ in range(_RESETS_COMPARED):
            observation, info = self.reset(slot, script, start, action_space)
            seen.append(Copier().copy(observation))
        if not all(is_same(seen[0], other) for other in seen[1:]):
            self._warn(f"seed of {script.env.name}", ignored_seed(script.env.name))
        return observation, info

    def stepper(self, slot: int, script: TaskScript) -> Callable[[object], Any]:
        env = self._envs[slot][1]
        if not script.render:
            return env.step

        def step(action: object) -> Any:
            *outcome, info = env.step(action)
            return *outcome, with_extras(info, env.render(), False)

        return step

    def close(self, slot: int) -> None:
        if slot in self._envs:
            self._watchdog.beats += 1
            with contextlib.suppress(*USER_ERRORS):
                self._envs.pop(slot)[1].close()
        self._watchdog.beats += 1

    def close_all(self) -> None:
        for slot in reversed(list(self._envs)):
            self.close(slot)


def ignored_seed(name: str) -> str:
    return (
        f"{name!r} does not honour its seed: resets with the same one gave different observations. So episodes depend "
        "on the workers and cannot be replayed, and each new worker or run may repeat earlier ones. Make "
        "reset(seed=...) decide all that is random, in a wrapper if need be."
    )


def is_same(one: Any, other: Any) -> bool:
    """Whether two values that a `Copier` made are equal, NaN included."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, Unstorable) or isinstance(other, Unstorable):
        return True
    one, other = np.asarray(one), np.asarray(other)
    return bool(np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f"))
