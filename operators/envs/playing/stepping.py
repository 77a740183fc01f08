"""Beginning, stepping and failing single episodes, and knowing whom to blame for an error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...capture.assembler import Warn
from ...capture.copying import IMMUTABLE
from ...capture.episode_buffer import BLOCK_BYTES, EpisodeBuffer
from ...capture.vector_rows import on_host
from ...errors import describe
from ...units import format_duration
from ..policies.actions import check_action, outside_space
from ..policies.hosted import Choice
from ..policy import PolicyOutput
from ..watchdog import Hung, Watchdog
from .script import Receiver
from .separate_envs import SeparateEnvs

ENVIRONMENT, POLICY = "The environment", "The policy"


@dataclass(slots=True, eq=False)
class Playing:
    """An episode that is being played."""

    receiver: Receiver
    number: int
    has_hung: bool = False
    replies_lost: int = 0
    buffer: EpisodeBuffer | None = None
    observation: Any = None

    def forget(self) -> None:
        """Drop what was played, so that it can begin again."""
        if self.buffer:
            self.receiver.drop(self.buffer)
        self.buffer = self.observation = None


class Stepper:
    """Moves episodes on in the slots of some environments. `culprit` is whose code ran last."""

    def __init__(self, watchdog: Watchdog, warn: Warn, should_abandon: Callable[[], bool]) -> None:
        self.envs = SeparateEnvs(watchdog, warn)
        self.watchdog, self.warn, self.should_abandon = watchdog, warn, should_abandon
        self.culprit = ENVIRONMENT
        self.block_bytes = BLOCK_BYTES
        self._action: Any = None  # As the policy gave it, for the step that ran last.

    def begin(self, slot: int, episode: Playing) -> EpisodeBuffer:
        receiver = episode.receiver
        script, start = receiver.script, receiver.script.start(episode.number)
        self.culprit, self._action = ENVIRONMENT, None
        reset = self.envs.reset
        if receiver.checks_seed:
            reset, receiver.checks_seed = self.envs.reset_and_check, False
        episode.observation, info = reset(slot, script, start, receiver.policy.spaces[1])
        key, instruction = str(episode.number), script.task.instruction
        buffer = EpisodeBuffer(
            receiver.add, key, episode.observation, info, start.env_seed, instruction, self.block_bytes
        )
        buffer.metadata, episode.buffer = script.metadata, buffer
        self.culprit = POLICY
        receiver.policy.begin(slot, start)
        self.watchdog.beats += 1
        return buffer

    def execute(self, slot: int, episode: Playing, choice: Choice) -> bool:
        """Play a choice's actions, storing the observation after each. Returns whether the episode ended."""
        self.culprit = ENVIRONMENT
        buffer, step = episode.buffer, self.envs.stepper(slot, episode.receiver.script)
        assert buffer is not None
        for action in choice.actions:
            kept, extras = buffer.copy(action), buffer.copy(choice.extras)
            self._action = kept
            outcome = step(action)
            has_ended = buffer.add(kept, outcome, extras)
            episode.observation = outcome[0]
            self.watchdog.beats += 1
            if has_ended:
                buffer.end(complete=True)
                return True
        return False

    def play_through(self, episode: Playing, policy: Callable[[Any], Any]) -> None:
        """A whole episode with a function that gives single actions. This loop is most of a cheap step's cost."""
        buffer, receiver = self.begin(0, episode), episode.receiver
        step, watchdog, observation = self.envs.stepper(0, receiver.script), self.watchdog, episode.observation
        is_checked = False
        while True:
            self.culprit = POLICY
            kept = action = policy(observation)
            extras = None
            if type(action) not in IMMUTABLE:
                if type(action) is PolicyOutput:
                    action, extras = action.action, buffer.copy(action.extras)
                if type(action) is not np.ndarray:
                    action = on_host(action)
                kept = buffer.copy(action)
            if not is_checked:
                check_action(action, receiver.policy.spaces[1], self.warn)
                is_checked = True
            self.culprit, self._action = ENVIRONMENT, kept
            outcome = step(action)
            has_ended = buffer.add(kept, outcome, extras)
            watchdog.beats += 1
            if has_ended:
                buffer.end(complete=True)
                return
            if not watchdog.beats % 16 and self.should_abandon():
                return
            observation = outcome[0]

    def fail(self, slot: int, episode: Playing, error: BaseException) -> bool:
        """Fail an episode, unless it hung for the first time: then return True. An environment to blame is closed."""
        self.watchdog.beats += 1
        culprit, step = self.culprit, "at the reset"
        if episode.buffer:
            step = f"at step {episode.buffer.num_steps}"
        episode.forget()
        if culprit == ENVIRONMENT:
            self.envs.close(slot)
        reason = f"{culprit} raised {describe(error)} {step}"
        if culprit == ENVIRONMENT and self._action is not None:
            misfit = outside_space(self._action, episode.receiver.policy.spaces[1])
            if misfit:
                reason += f". The policy had given it {misfit}"
        if isinstance(error, Hung):
            if not episode.has_hung:
                episode.has_hung = True
                return True
            reason = f"{culprit} hung for {format_duration(self.watchdog.seconds)} {step}, twice"
        episode.receiver.fail(episode.number, reason, error)
        return False
