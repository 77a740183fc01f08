"""Recording a vector environment."""

from __future__ import annotations

import contextlib
from dataclasses import KW_ONLY
from functools import cache
from typing import Any, Self

from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from .. import shutdown
from ..capture.episode_buffer import check_renders
from ..capture.vector.autoreset import parse_mode
from ..envs.gym_internals import single_spec
from ..envs.vec_env import VecEnvAdapter, is_vec_env, vec_env_wrapper_class
from ..envs.vector import VectorObserver, is_batched, single_spaces
from ..errors import UsageError
from ..model.episode import check_instruction
from ..options import Place, method_takes
from .native import NativeRecorder
from .session import RecorderStats, RecordingOptions, RecordingSession


class VectorRecorderOptions(RecordingOptions):
    env: VectorEnv[Any, Any, Any]
    url: Place
    name: str | None = None
    _: KW_ONLY
    autoreset_mode: AutoresetMode | str | None = None


class VectorRecorder(VectorWrapper):
    """Records the episodes of every sub-environment. They are the same under all three autoreset modes.

    It takes the options of `Recorder`, less `paused`. `autoreset_mode` overrules what the environment declares or
    shows. Given a `VecEnv` of Stable-Baselines3, it returns one, with the same controls.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if arguments and is_vec_env(arguments[0]):
            return _vec_env_recorder()(cls(VecEnvAdapter(arguments[0]), *arguments[1:], **keywords), arguments[0])
        if is_vec_env(keywords.get("env")):
            return cls(keywords.pop("env"), **keywords)
        return super().__new__(cls)

    @method_takes(VectorRecorderOptions)
    def __init__(self, options: VectorRecorderOptions) -> None:
        env = options.env
        if not is_batched(env):
            raise UsageError(f"Expected a gymnasium VectorEnv, found {env!r:.80}. For one environment use Recorder.")
        super().__init__(VectorEnv())  # Gymnasium would refuse Isaac Lab's kind.
        self.env = env
        spaces = self.single_observation_space, self.single_action_space = single_spaces(env)
        mode = None
        if options.autoreset_mode is not None:
            mode = parse_mode(options.autoreset_mode)
        if options.render:
            check_renders(env)
        self._instruction = check_instruction(options.instruction)
        self._observer = VectorObserver(
            env,
            mode,
            lambda block: self._session.add_steps(block),
            lambda subject, message: self._session.warn(subject, message),
            render=options.render,
            timestamps=options.timestamps,
        )
        self._observer.tracker.instruct(self._instruction)
        self._session: RecordingSession = RecordingSession(
            env, spaces, single_spec(env), options.url, options.name, options
        )
        shutdown.close_at_exit(self._finish)
        self._session.tell()

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # So that `help` shows the options.

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        return self._observer.size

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
        self._observer.tracker.instruct(text)

    def reset(self, *arguments: Any, seed: Any = None, options: dict[str, Any] | None = None, **keywords: Any) -> Any:
        """Further arguments go to the environment, such as EnvPool's `env_id` and Isaac Lab's `env_ids`."""
        self._check()
        return self._observer.reset(*arguments, seed=seed, options=options, **keywords)

    def step(self, actions: Any, *arguments: Any, **keywords: Any) -> Any:
        self._check()
        return self._observer.step(actions, *arguments, **keywords)

    def async_reset(self) -> None:
        """As EnvPool's."""
        self._check()
        self._observer.async_reset()

    def send(self, actions: Any, *arguments: Any, **keywords: Any) -> None:
        """As EnvPool's and ALE's."""
        self._check()
        self._observer.send(actions, *arguments, **keywords)

    def recv(self) -> Any:
        """As EnvPool's and ALE's."""
        self._check()
        return self._observer.recv()

    def _check(self) -> None:
        self._session.check_open()
        self._session.tell(depth=2)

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
            self._observer.tracker.close()
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@cache
def _vec_env_recorder() -> Any:
    """The class is made on first use, as Stable-Baselines3 takes nothing but its own subclasses."""

    class VecEnvRecorder(NativeRecorder, vec_env_wrapper_class()):  # type: ignore[misc]
        def reset(self) -> Any:
            self._recorder.reset(seed=list(self._adapter.next_seeds or ()))
            return self._adapter.result

        def step_async(self, actions: Any) -> None:
            self._actions = actions

        def step_wait(self) -> Any:
            return self._step(self._actions)

    return VecEnvRecorder
