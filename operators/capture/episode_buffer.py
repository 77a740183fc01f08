"""An episode while it is being played. This runs in the caller's loop, so it only copies."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import UsageError
from .agents import actions_played, ends_episode, flags_by_agent, is_by_agent
from .copying import IMMUTABLE, Copier
from .stacking import float_if_int

BLOCK_BYTES = 4 * 2**20
_BYTES_PER_STEP = 400  # Python's own objects.
NO_OBSERVATION = object()  # For a last step whose observation the environment withheld.

# Action, reward, terminated, truncated, the policy's extras; then the observation and info that followed.
CapturedStep: TypeAlias = tuple[Any, Any, Any, Any, Any, Any, Any]


class Block(NamedTuple):
    """Consecutive steps of one take."""

    take: EpisodeBuffer
    start: int  # The number of its first step.
    steps: list[CapturedStep]
    bytes: int
    is_last: bool


class EpisodeBuffer(Copier):
    """Copies the steps of one take, and hands them on in blocks. What describes it may change until `end`."""

    __slots__ = (
        "__weakref__",
        "_block_bytes",
        "_hand_on",
        "_handed_on",
        "_latest",
        "_steps",
        "complete",
        "first",
        "instruction",
        "is_discarded",
        "key",
        "metadata",
        "seed",
        "success",
    )

    def __init__(
        self,
        hand_on: Callable[[Block], object],
        key: str,
        observation: object,
        info: object,
        seed: int | None = None,
        instruction: str | None = None,
        block_bytes: int = BLOCK_BYTES,
    ) -> None:
        self.bytes = self._handed_on = 0
        self._hand_on, self._block_bytes = hand_on, block_bytes
        self._steps: list[CapturedStep] = []
        self.first = self._latest = self.copy(observation), self.copy(info or None)
        self.key, self.seed, self.instruction = key, seed, instruction
        self.metadata: dict[str, Any] = {}
        self.success: bool | None = None
        self.complete: bool | None = None
        self.is_discarded = False

    @property
    def num_steps(self) -> int:
        return self._handed_on + len(self._steps)

    @property
    def latest(self) -> tuple[Any, Any]:
        """The newest observation and info."""
        if self._steps:
            return self._steps[-1][5:]
        return self._latest

    def add(self, action: object, outcome: tuple[Any, Any, Any, Any, Any], extras: object = None) -> bool:
        """Add what `env.step` returned, and tell whether that ends the episode.

        The action and extras are copies, made before the environment saw them.
        """
        observation, reward, terminated, truncated, info = outcome
        if type(observation) is np.ndarray:
            size = self.bytes + observation.nbytes
            observation = observation.copy()
        else:
            if observation is not NO_OBSERVATION:
                observation = self.copy(observation)
            size = self.bytes
        self.bytes = size + _BYTES_PER_STEP
        if type(reward) not in IMMUTABLE:
            reward = self.copy(reward)
        kept_info = None
        if info:
            kept_info = self.copy(info)
        if type(terminated) is bool and type(truncated) is bool:
            has_ended = terminated or truncated
        elif is_by_agent(terminated, truncated):
            has_ended, action = ends_episode(terminated, truncated), actions_played(action, terminated)
            terminated, truncated = flags_by_agent(terminated, truncated)
            if type(reward) is dict:
                reward = {agent: float_if_int(each) for agent, each in reward.items()}
        else:
            terminated, truncated = bool(terminated), bool(truncated)
            has_ended = terminated or truncated
        self._steps.append((action, reward, terminated, truncated, extras, observation, kept_info))
        if size > self._block_bytes:
            self._flush(False)
        return has_ended

    def end(self, complete: bool) -> None:
        self.complete = complete
        self._flush(True)

    def _flush(self, is_last: bool) -> None:
        steps = self._steps
        block = Block(self, self._handed_on, steps, self.bytes, is_last)
        if steps:
            self._latest = steps[-1][5:]
        self._handed_on += len(steps)
        self._steps, self.bytes = [], 0
        self._hand_on(block)


def check_renders(env: Any) -> None:
    if env.render_mode in (None, "human") or env.render_mode.endswith("_list"):
        raise UsageError(
            f"Storing rendered frames needs an environment that returns them, but its render_mode is "
            f"{env.render_mode!r}. Make it with render_mode='rgb_array'."
        )


def with_extras(info: Mapping[str, object] | None, frame: object, timestamp: bool) -> dict[str, Any]:
    """`info` with a rendered frame and the time. The environment's own keys of those names move aside."""
    extras = {}
    if frame is not None:
        extras["render"] = frame
    if timestamp:
        extras["timestamp"] = time.time()
    own = {}
    for key, value in (info or {}).items():
        if key in extras:
            own[f"env_{key}"] = value
        else:
            own[key] = value
    return own | extras
