"""Recording one environment."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import KW_ONLY
from functools import cache
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from .. import shutdown
from ..capture.agents import ends_episode
from ..capture.copying import IMMUTABLE, Copier
from ..capture.episode_buffer import EpisodeBuffer, check_renders, with_extras
from ..capture.origin import Origin, note_origin, random_state
from ..envs.adapters.parallel import ParallelAdapter, is_parallel, parallel_wrapper_class
from ..envs.adapters.single import adapted, how_to_adapt
from ..envs.recipe import AnyEnv, describe_spec
from ..errors import UsageError
from ..model.episode import check_instruction
from ..options import Place, method_takes
from .native import NativeRecorder, controls
from .session import RecorderStats, RecordingOptions, RecordingSession


class RecorderOptions(RecordingOptions):
    env: gym.Env[Any, Any]
    url: Place
    name: str | None = None
    _: KW_ONLY
    paused: bool = False


class Recorder(gym.Wrapper[Any, Any, Any, Any]):
    """Records each episode into a dataset of the corpus at `url`, and changes nothing that passes through it.

    Its controls may be called from another thread than `step`. Given a parallel environment of PettingZoo, it returns
    one, with the same controls. One of dm_env gets Gymnasium's interface.

    Args:
        name: The dataset. By default, the environment's id.
        instruction: The task's text. Assign to the attribute to change it between episodes.
        paused: Record nothing after a reset until `start`.
        render: Store `env.render()` with each observation, as `info/render`.
        timestamps: Store the wall-clock time of each observation, as `info/timestamp`.
        images: `lossless`, `jpeg[:Q]` or `video[:CODEC[:CRF]]`, or a dict of those by column.
        roles: `colour`, `depth` or `mask` by column, where the name does not tell. The dataset keeps them.
        fps: Steps a second. By default, the environment's `render_fps`.
        metadata: Describes the dataset.
        commit_interval: The longest that a finished episode waits for its commit to start. If it is left out, that
            grows to a minute after 1,800 commits.
        spool: The local folder in which episodes wait to be committed.

    The options for shards, and `storage_options`, are those of `Writer`.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if arguments and is_parallel(arguments[0]):
            adapter = ParallelAdapter(arguments[0], passes_all=True)
            return _parallel_recorder()(cls(adapter, *arguments[1:], **keywords), arguments[0])
        if is_parallel(keywords.get("env")):
            return cls(keywords.pop("env"), **keywords)
        return super().__new__(cls)

    @method_takes(RecorderOptions)
    def __init__(self, options: RecorderOptions) -> None:
        env = adapted(options.env)
        if not isinstance(env, gym.Env):
            advice = how_to_adapt(env) or "For vector environments use VectorRecorder."
            raise UsageError(f"Expected a gymnasium.Env, found {env!r:.80}. {advice}")
        super().__init__(env)
        if options.render:
            check_renders(env)
        self._instruction = check_instruction(options.instruction)
        self._paused, self._renders, self._timestamps = options.paused, options.render, options.timestamps
        self._has_extras = options.render or options.timestamps
        self._resets_itself = _has_autoreset(env)
        self._base = env.unwrapped
        self._lock = threading.RLock()
        self._copier = Copier()
        self._take: EpisodeBuffer | None = None  # While recording.
        self._last: EpisodeBuffer | None = None  # The take that `discard` and `mark_success` judge.
        self._latest: tuple[Any, Any] | None = None  # The observation and info, while not recording.
        self._origin: Origin | None = None  # Of the last reset, until the first step.
        self._is_over = False
        self._session = RecordingSession(
            env, (env.observation_space, env.action_space), describe_spec(env.spec), options.url, options.name, options
        )
        self._news = self._session.news
        self._is_exiting = False
        shutdown.close_at_exit(self._finish_at_exit)
        self._session.tell()

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # So that `help` shows the options.

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The environment's own: making it again should not start another recording."""
        return self.env.spec

    @property
    def stats(self) -> RecorderStats:
        return self._session.stats

    @property
    def is_recording(self) -> bool:
        return self._take is not None

    @property
    def instruction(self) -> str | None:
        """The text for every take that has not yet made a step."""
        return self._instruction

    @instruction.setter
    def instruction(self, text: str | None) -> None:
        with self._lock:
            self._instruction = check_instruction(text)
            if self._take is not None and not self._take.num_steps:
                self._take.instruction = text

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._check_open()
        if self._news:
            self._session.tell()
        with self._lock:
            self._end("reset")
            self._latest = None
        state = None
        if seed is None:
            state = random_state(self._base)
        origin = seed, self._copier.copy(options), state
        result = self.env.reset(seed=seed, options=options)
        self._after_reset(*result, origin)
        return result

    def _after_reset(self, observation: object, info: dict[str, Any], origin: Origin) -> None:
        if self._has_extras:
            info = self._with_extras(info)
        with self._lock:
            self._origin, self._is_over = origin, False
            if self._paused:
                self._latest = self._copier.copy((observation, info))
            else:
                self._begin(observation, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._news:
            self._session.tell()
        if self._take is None:
            self._check_open()
            if self._is_over and self._resets_itself:
                return self._step_that_resets(action)
        kept = action
        if type(action) not in IMMUTABLE:
            kept = (self._take or self._copier).copy(action)
        result = outcome = self.env.step(action)
        if self._has_extras:
            outcome = (*result[:4], self._with_extras(result[4]))
        with self._lock:
            self._origin = None
            if self._take is None:
                self._pass(outcome)
            elif self._take.add(kept, outcome):
                self._end()
                self._is_over = True
        return result

    def _step_that_resets(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        origin = None, None, random_state(self._base)
        result = self.env.step(action)
        self._after_reset(result[0], result[4], origin)
        return result

    def _pass(self, outcome: tuple[object, object, object, object, object]) -> None:
        if not self._paused and (self._is_over or self._last is None):
            self._session.warn(
                "unrecorded", "Steps outside an episode are not recorded. Call `reset`, or `start` to go on from here."
            )
        self._is_over = self._is_over or ends_episode(outcome[2], outcome[3])
        self._latest = self._copier.copy((outcome[0], outcome[4]))

    def _with_extras(self, info: dict[str, Any]) -> dict[str, Any]:
        frame: object = None
        if self._renders:
            frame = self.env.render()
        return with_extras(info, frame, self._timestamps)

    def _begin(self, observation: object, info: dict[str, Any]) -> None:
        seed = None
        if self._origin:
            seed = self._origin[0]
        self._take = self._last = self._session.begin(observation, info, seed, self._instruction)
        note_origin(self._take, self._origin, self._session.warn)

    def _end(self, cut_by: str | None = None) -> None:
        take = self._take
        if take:
            self._take, self._latest = None, take.latest
            self._session.end(take, cut_by)

    def start(self, instruction: str | None = None) -> None:
        """Begin a take from the latest observation. While recording, it goes on with the take that has begun."""
        self._session.check_open()
        with self._lock:
            if instruction is not None:
                self.instruction = instruction
            if self._take is None:
                if self._is_over and self._resets_itself:
                    raise UsageError("This episode is over, and the next `step` resets. Start after that.")
                if self._latest is None:
                    raise UsageError("There is no observation to start from yet. Call `reset` first.")
                self._begin(*self._latest)
                self._is_over = False

    def stop(self) -> None:
        """End the take as a complete episode, and record nothing until `start` or `reset`."""
        with self._lock:
            self._end()

    def discard(self) -> None:
        """Throw away the take being recorded, or else the last one, even if it is committed."""
        with self._lock:
            take = self._judged("discard")
            if self._take:
                self._take, self._latest = None, take.latest
            self._session.discard(take)

    def mark_success(self, success: bool = True) -> None:
        """Judge the take being recorded, or else the last one, even if it is committed. It overrides the infos."""
        with self._lock:
            self._session.mark(self._judged("mark"), bool(success))

    def _judged(self, verb: str) -> EpisodeBuffer:
        if self._last is None or self._session.is_closed:
            raise UsageError(f"There is no take to {verb}: none has begun, or the recorder is closed.")
        return self._last

    def flush(self) -> None:
        """Commit every finished take now."""
        self._session.flush()

    def close(self) -> None:
        """Close the environment, and commit what is left. At exit, the commit happens without this."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._finish)
            self.env.close()

    def _check_open(self) -> None:
        if not self._is_exiting:
            self._session.check_open()

    def _finish_at_exit(self) -> None:
        """Commit, but let steps pass: the user's own exit handlers run after this, and may park the robot."""
        self._is_exiting = self._paused = True
        self._finish()

    def _finish(self) -> None:
        shutdown.forget(self._finish_at_exit)
        with self._lock:
            if self._session.is_open_here():
                self._end("close")
                self._session.close()


@cache
def _parallel_recorder() -> Any:
    """The class is made on first use, as PettingZoo's wrappers and trainers take nothing but its own subclasses."""

    class ParallelRecorder(NativeRecorder, parallel_wrapper_class()):  # type: ignore[misc]
        start, stop, is_recording = controls("start", "stop", "is_recording")
        discard, mark_success = controls("discard", "mark_success")

        def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
            return self._recorder.reset(seed=seed, options=options)

        def step(self, actions: Any) -> Any:
            return self._step(actions)

    return ParallelRecorder


def _has_autoreset(env: AnyEnv) -> bool:
    return isinstance(env, gym.wrappers.Autoreset) or (isinstance(env, gym.Wrapper) and _has_autoreset(env.env))
