"""Following a batched simulator's calls, and what sets each family of them apart."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ..capture.copying import Copier, is_tensor
from ..capture.origin import OPTIONS, storable_options, storable_seed
from ..capture.rules import Warn
from ..capture.stacking import float_if_int, form_of
from ..capture.vector.autoreset import AutoresetJudge, parse_mode
from ..capture.vector.batches import BatchCopier, InfoPart, by_key, host_array
from ..capture.vector.block import Leaves, VectorBlock
from ..capture.vector.slots import EVERY_SLOT, SeenBatch, Slots, SlotTracker, StepBatch
from ..model.columns import Array
from ..model.json_values import to_json
from ..model.spaces import AnySpace
from .gym_internals import ExactInfos, check_private_parts, protect_final_steps, resetting_again

_FINAL_OBSERVATIONS = ("final_obs", "final_observation")
# The options and keywords by which Gymnasium, ManiSkill, Isaac Lab and EnvPool reset only some slots.
_SELECTORS = ("reset_mask", "env_idx", "env_ids", "env_id")


def is_batched(env: object) -> bool:
    """Isaac Lab's and ManiSkill's own environments are a `gym.Env` that steps many at once."""
    if isinstance(env, gym.Env) and not isinstance(env, VectorEnv):
        return hasattr(env.unwrapped, "num_envs") and hasattr(env.unwrapped, "single_observation_space")
    return isinstance(env, VectorEnv)


def attribute_of(env: Any, name: str, default: Any = None) -> Any:
    """That of the outermost wrapper that has it."""
    while not hasattr(env, name) and hasattr(env, "env"):
        env = env.env
    return getattr(env, name, default)


def single_spaces(env: Any) -> tuple[AnySpace, AnySpace]:
    return attribute_of(env, "single_observation_space"), attribute_of(env, "single_action_space")


def is_from(env: Any, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(env.unwrapped).__mro__)


def declared_mode(env: Any) -> AutoresetMode | None:
    base = env.unwrapped
    # Environments write their mode into metadata that others share, so an attribute comes first.
    declared = getattr(base, "autoreset_mode", None)
    is_everyones = env.metadata is VectorEnv.metadata or env.metadata is gym.Env.metadata
    if declared is None and not is_everyones:
        declared = env.metadata.get("autoreset_mode")
    if declared is not None:
        return parse_mode(declared)
    if attribute_of(env, "auto_reset") is False:  # ManiSkill's switch.
        return AutoresetMode.DISABLED
    is_isaac_lab = not isinstance(base, VectorEnv) and getattr(base, "is_vector_env", False)
    if is_isaac_lab or is_from(env, "gymnax"):
        return AutoresetMode.SAME_STEP
    if _is_addressed(base):  # As EnvPool was before it said so.
        return AutoresetMode.NEXT_STEP
    return None


def _is_addressed(base: Any) -> bool:
    """Whether it may answer with whichever slots finish first, which it names in the infos."""
    return hasattr(base, "send") and hasattr(base, "recv")


class VectorObserver:
    """Makes the calls to a batched simulator, and hands on copies of all that passes, as blocks."""

    def __init__(
        self,
        env: Any,
        mode: AutoresetMode | None,
        hand_on: Callable[[VectorBlock], object],
        warn: Warn,
        *,
        render: bool = False,
        timestamps: bool = False,
    ) -> None:
        base = env.unwrapped
        check_private_parts(base)
        self.env, self._base = env, base
        self.size = int(attribute_of(env, "num_envs"))
        self._warn, self._renders, self._timestamps = warn, render, timestamps
        self._observation_form, self._action_form = map(form_of, single_spaces(env))
        self._judge = AutoresetJudge(mode, declared_mode(env), warn)
        self.start_over(hand_on)
        self._has_seeds = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self._is_addressed = _is_addressed(base)
        self._is_ale = is_from(env, "ale_py")
        self._answered: Slots = EVERY_SLOT
        self._exact = ExactInfos(base)
        if self._judge.mode is AutoresetMode.SAME_STEP:
            protect_final_steps(base)

    def start_over(self, hand_on: Callable[[VectorBlock], object]) -> None:
        """Forget the episodes in play, and count episodes from zero."""
        self.tracker = SlotTracker(self.size, self._judge, hand_on, self._warn)

    def reset(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        options = Copier().copy(keywords.get("options") or {})  # Gymnasium takes the mask out of the caller's dict.
        selectors = {name: options.pop(name, None) for name in _SELECTORS}
        selectors |= {name: keywords[name] for name in _SELECTORS if name in keywords}
        if arguments and self._is_addressed:
            selectors["env_id"] = arguments[0]
        is_reset = self._selected(selectors)
        self._exact.infos = {}
        result: tuple[Any, Any] = self.env.reset(*arguments, **keywords)
        infos = self._infos(result[1])
        seen = self._seen(self._copier_for(infos), result[0], infos)
        if options and is_reset.all():
            self._warn_if_partial(seen, options)
        metadata = None
        if options:
            metadata = to_json({OPTIONS: storable_options(options, self._warn)})
        self.tracker.reset(is_reset, seen, self._seeds(keywords.get("seed"), is_reset), metadata)
        again = resetting_again(self._base)
        if again:
            self.tracker.expect_reset(np.isin(np.arange(self.size), list(again)))
        return result

    def async_reset(self) -> None:
        self.env.async_reset()
        self.tracker.reset(np.ones(self.size, bool), None, None, None)

    def step(self, actions: Any, *arguments: Any, extras: Any = None, truncates: bool = False, **keywords: Any) -> Any:
        """`extras` are a policy's values to store beside its actions. `truncates` ends every episode here."""
        slots = self._addressees(actions, arguments, keywords)
        acted, size = self._acted(slots, actions, extras)
        self._exact.infos = {}
        result = self.env.step(actions, *arguments, **keywords)
        if self._is_addressed:
            self.tracker.send(slots, acted, size)
            acted, size = {}, 0
        step = self._copied(result, acted, size)
        if truncates:
            step.per_step["truncated"] = np.ones(self.size, bool)
        self.tracker.step(step)
        if truncates:
            self.tracker.close(complete=True)
        return result

    def send(self, actions: Any, *arguments: Any, **keywords: Any) -> None:
        slots = self._addressees(actions, arguments, keywords)
        acted, size = self._acted(slots, actions, None)
        self.env.send(actions, *arguments, **keywords)
        self.tracker.send(slots, acted, size)

    def recv(self) -> Any:
        result = self.env.recv()
        self.tracker.step(self._copied(result, {}, 0))
        return result

    def _selected(self, selectors: Mapping[str, Any]) -> Array:
        for selector in selectors.values():
            if selector is not None:
                is_reset = np.zeros(self.size, bool)
                chosen = host_array(selector)
                if chosen.dtype != bool and selector is selectors["reset_mask"]:
                    chosen = chosen.astype(bool)
                if chosen.size:
                    is_reset[chosen] = True
                return is_reset
        return np.ones(self.size, bool)

    def _warn_if_partial(self, seen: SeenBatch, options: Mapping[str, Any]) -> None:
        unchanged = self.tracker.carry_on_through(seen)
        if unchanged.any() and not unchanged.all():
            self._warn(
                "partial reset",
                f"A reset with the options {list(options)} left {unchanged.sum()} of {self.size} observations as they "
                f"were, but was recorded as a reset of all. If it resets only some, name them by one of {_SELECTORS}.",
            )

    def _seeds(self, seed: Any, is_reset: Array) -> Array | None:
        """Each slot's own seed. Natively vectorised environments draw all from one, so none has its own."""
        seeds = np.full(self.size, None, object)
        if isinstance(seed, Sequence) or ((is_tensor(seed) or isinstance(seed, np.ndarray)) and np.ndim(seed)):
            given = [storable_seed(each, self._warn) for each in Copier().copy(seed)]
            if len(given) == self.size:
                seeds[:] = given
            elif len(given) == is_reset.sum():
                seeds[is_reset] = given
        elif seed is not None and self._has_seeds:
            seeds[:] = [storable_seed(int(seed) + slot, self._warn) for slot in range(self.size)]
        return seeds

    def _addressees(self, actions: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Slots:
        if not self._is_addressed:
            return EVERY_SLOT
        if self._is_ale:
            return self._answered
        named = [*arguments, keywords.get("env_id")]
        if isinstance(actions, dict):
            named.append(actions.get("env_id"))
        for slots in named:
            if slots is not None:
                return host_array(slots).astype(np.int64).reshape(-1)
        return EVERY_SLOT

    def _acted(self, slots: Slots, actions: Any, extras: Any) -> tuple[Leaves, int]:
        copier = BatchCopier(self.size)
        if isinstance(slots, np.ndarray):
            copier.size = len(slots)
        leaves = copier.leaves("action", actions, self._action_form)
        if extras:
            leaves |= copier.leaves("info/policy", extras)
        return leaves, copier.bytes

    def _infos(self, infos: Any) -> dict[Any, Any]:
        """The infos as one batch, which is ours to change."""
        if isinstance(infos, list | tuple):
            batch: dict[Any, Any] = by_key(infos)
        else:
            batch = dict(infos or {})
        if self._exact.infos:
            exact = by_key([self._exact.infos.get(slot) for slot in range(self.size)])
            exact.pop("final_obs", None)  # A wrapper may have transformed it.
            for key, values in exact.items():
                batch[key] = values
                batch.pop(f"_{key}", None)
        return batch

    def _copier_for(self, infos: Mapping[Any, Any]) -> BatchCopier:
        if self._is_addressed and "env_id" in infos:
            self._answered = host_array(infos["env_id"]).astype(np.int64)
            return BatchCopier(len(self._answered))
        return BatchCopier(self.size)

    def _seen(self, copier: BatchCopier, observations: Any, infos: dict[Any, Any]) -> SeenBatch:
        seen = SeenBatch(self._answered, copier.leaves("observation", observations, self._observation_form), [], {}, {})
        if self._renders:
            seen.frames = copier.leaves("info/render", self.env.render())
        if self._timestamps:
            seen.time = {"info/timestamp": np.full(copier.size, time.time())}
        if infos:
            seen.infos = self._info_parts(copier, infos)
        seen.bytes = copier.bytes
        return seen

    def _info_parts(self, copier: BatchCopier, infos: Any) -> list[InfoPart]:
        """The environment's own `render` and `timestamp` make way for ours."""
        if isinstance(infos, list | tuple | np.ndarray):
            infos = by_key(list(infos))
        for key, is_ours in (("render", self._renders), ("timestamp", self._timestamps)):
            if is_ours and key in infos:
                names = {key: f"env_{key}", f"_{key}": f"_env_{key}"}
                infos = {names.get(name, name): value for name, value in infos.items()}
        return copier.infos(infos)

    def _copied(self, result: Any, acted: Leaves, size: int) -> StepBatch:
        observations, rewards, terminated, truncated, infos = result
        infos = self._infos(infos)
        copier = self._copier_for(infos)
        copier.bytes = size
        terminated, truncated = copier.flags("terminated", terminated), copier.flags("truncated", truncated)
        if type(rewards) is list:
            rewards = list(map(float_if_int, rewards))
        per_step = acted | copier.leaves("reward", rewards) | {"terminated": terminated, "truncated": truncated}
        done = terminated | truncated
        final_observations = final_infos = None
        if infos:
            final_observations, final_infos = self._take_finals(copier, infos, done)
        seen = self._seen(copier, observations, infos)
        return StepBatch(seen, per_step, done, final_observations, final_infos)

    def _take_finals(
        self, copier: BatchCopier, infos: dict[Any, Any], done: Array
    ) -> tuple[Leaves | None, list[InfoPart] | None]:
        """Take the ended episodes' last observations and infos out of a step's infos, where they may also be stale."""
        finals = {}
        for key in (*_FINAL_OBSERVATIONS, "final_info"):
            if infos.get(key) is not None:
                finals[key] = infos[key]
            infos.pop(key, None)
            infos.pop(f"_{key}", None)
        if not finals or not done.any():
            return None, None
        observations = parts = None
        for key in _FINAL_OBSERVATIONS:
            if key in finals and observations is None:
                observations = copier.leaves("observation", finals[key], self._observation_form, done.nonzero()[0])
        if "final_info" in finals:
            parts = self._info_parts(copier, finals["final_info"])
        elif self._is_ale:  # Its infos describe the next episode by now, and those of the last step are lost.
            parts = []
        return observations, parts
