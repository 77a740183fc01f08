"""Recording a vector environment."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from .. import shutdown
from ..capture.copying import Copier
from ..capture.episode_buffer import NO_OBSERVATION, EpisodeBuffer, check_instruction, check_renders, with_extras
from ..capture.origin import note_origin
from ..capture.vector_rows import info_of, on_host, row_of
from ..envs.gym_internals import ExactInfos, check_private_parts, protect_final_steps, resetting_again, single_spec
from ..errors import UsageError
from ..options import Place, method_takes
from .session import RecorderStats, RecordingOptions, RecordingSession

_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")


class VectorRecorderOptions(RecordingOptions):
    env: VectorEnv[Any, Any, Any]
    url: Place
    name: str | None = None
    _: KW_ONLY
    autoreset_mode: AutoresetMode | str | None = None


class VectorRecorder(VectorWrapper):
    """Records the episodes of every sub-environment. They are the same under all three autoreset modes.

    It takes the options of `Recorder`, less `paused`. Give `autoreset_mode` if the environment does not declare it.
    """

    @method_takes(VectorRecorderOptions)
    def __init__(self, options: VectorRecorderOptions) -> None:
        env = options.env
        if not isinstance(env, VectorEnv):
            raise UsageError(f"Expected a gymnasium VectorEnv, found {env!r:.80}. For one environment use Recorder.")
        super().__init__(env)
        base = env.unwrapped
        check_private_parts(base)
        # The metadata of Gymnasium's own classes is shared with other instances, so their attribute comes first.
        self._mode = _parse_mode(
            options.autoreset_mode or getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        )
        if options.render:
            check_renders(env)
        self._instruction = check_instruction(options.instruction)
        self._renders, self._timestamps = options.render, options.timestamps
        self._spaces = env.single_observation_space, env.single_action_space
        self._has_seeds = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self._takes: list[EpisodeBuffer | None] = [None] * env.num_envs
        self._was_reset = False
        self._copier = Copier()
        self._session = RecordingSession(
            env, self._spaces, single_spec(env), options.url, options.name, options, env.num_envs
        )
        self._exact = ExactInfos(base)
        if self._mode is AutoresetMode.SAME_STEP:
            protect_final_steps(base)
        shutdown.close_at_exit(self._finish)
        self._session.tell()

    @property
    def stats(self) -> RecorderStats:
        return self._session.stats

    @property
    def instruction(self) -> str | None:
        """The text for every episode that has not yet made a step."""
        return self._instruction

    @instruction.setter
    def instruction(self, text: str | None) -> None:
        self._instruction = check_instruction(text)
        for take in self._takes:
            if take and not take.num_steps:
                take.instruction = text

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self._session.check_open()
        self._session.tell()
        given = self._copier.copy(options or {})  # Gymnasium takes the mask out of the caller's dict.
        mask = given.pop("reset_mask", None)
        self._exact.infos = {}
        result = self.env.reset(seed=seed, options=options)
        observations, infos, frames = on_host(result[0]), on_host(result[1]), self._frames()
        self._was_reset = True
        if mask is None:
            mask = np.ones(self.num_envs, bool)
        for slot in np.flatnonzero(mask).tolist():
            self._end(slot, "reset")
            self._begin(slot, observations, self._info(infos, slot), frames, self._seed_of(seed, slot), given)
        for slot in resetting_again(self.env.unwrapped):
            self._end(slot, "reset")
        return result

    def _seed_of(self, seed: Any, slot: int) -> int | None:
        """The seed of one slot's episode. Natively vectorised environments draw all from one, so none has its own."""
        if isinstance(seed, Sequence | np.ndarray):
            if seed[slot] is not None:
                return int(seed[slot])
        elif seed is not None and self._has_seeds:
            return int(seed) + slot
        return None

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        self._session.check_open()
        self._session.tell()
        kept = self._copier.copy(on_host(actions))
        self._exact.infos = {}
        result = self.env.step(actions)
        observations, rewards, terminated, truncated, infos = map(on_host, result)
        frames = self._frames()
        for slot, take in enumerate(self._takes):
            info = self._info(infos, slot)
            if take is None:
                if self._was_reset and self._mode is AutoresetMode.NEXT_STEP:  # This step was its reset.
                    self._begin(slot, observations, info, frames)
                else:
                    self._session.warn("unrecorded", "Steps outside an episode are not recorded. Call `reset` first.")
                continue
            is_over = terminated[slot] or truncated[slot]
            has_reset = is_over and self._mode is AutoresetMode.SAME_STEP
            if has_reset:
                observation, last_info = self._final(info)
                last_info = self._with_extras(last_info, None, slot)
            else:
                observation = row_of(observations, slot, self._spaces[0])
                last_info = self._with_extras(info, frames, slot)
            action = take.copy(row_of(kept, slot, self._spaces[1]))
            take.add(action, (observation, rewards[slot], terminated[slot], truncated[slot], last_info))
            if is_over:
                self._end(slot)
            if has_reset:
                self._begin(slot, observations, info, frames)
        return result

    def _final(self, info: dict[Any, Any]) -> tuple[Any, Any]:
        """Take the last observation and info of an episode out of the first info of the next."""
        found = [info.pop(key) for key in _FINAL_OBSERVATION_KEYS if key in info]
        if not found:
            self._session.warn(
                "final",
                "This environment resets without giving `final_obs`, so its episodes lack their last observation.",
            )
            return NO_OBSERVATION, info.pop("final_info", info)
        return found[0], info.pop("final_info", None)

    def _info(self, infos: Any, slot: int) -> dict[Any, Any]:
        info = {}
        if infos:
            info = info_of(infos, slot, self.num_envs)
        exact = self._exact.infos.get(slot, {})
        if "final_obs" in info and self.env is not self.env.unwrapped:  # A wrapper may have transformed it.
            exact.pop("final_obs", None)
        return info | exact

    def _frames(self) -> Any:
        if not self._renders:
            return None
        return on_host(self.env.render())

    def _with_extras(self, info: Any, frames: Any, slot: int) -> Any:
        if frames is not None:
            return with_extras(info, frames[slot], self._timestamps)
        if self._timestamps:
            return with_extras(info, None, True)
        return info

    def _begin(
        self, slot: int, observations: Any, info: Any, frames: Any, seed: int | None = None, options: object = None
    ) -> None:
        observation, info = row_of(observations, slot, self._spaces[0]), self._with_extras(info, frames, slot)
        take = self._takes[slot] = self._session.begin(observation, info, seed, self._instruction)
        note_origin(take, (seed, options, None), self._session.warn)

    def _end(self, slot: int, cut_by: str | None = None) -> None:
        take = self._takes[slot]
        if take:
            self._takes[slot] = None
            self._session.end(take, cut_by)

    def flush(self) -> None:
        """Commit every finished episode now."""
        self._session.flush()

    def close(self, **kwargs: Any) -> None:
        """Close the environments, and commit what is left. At exit, the commit happens without this."""
        if "_session" not in vars(self):
            return  # Older Gymnasium also closes a wrapper that refused its arguments, as it is freed.
        with contextlib.ExitStack() as stack:
            stack.callback(self._finish)
            self.env.close(**kwargs)

    def _finish(self) -> None:
        shutdown.forget(self._finish)
        if self._session.is_open_here():
            for slot in range(len(self._takes)):
                self._end(slot, "close")
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _parse_mode(mode: AutoresetMode | str | None) -> AutoresetMode:
    try:
        return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
    except ValueError:
        names = ", ".join(repr(known.value) for known in AutoresetMode)
        raise UsageError(f"Expected an autoreset mode of {names}; found {mode!r}.") from None
