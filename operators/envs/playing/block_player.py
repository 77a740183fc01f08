"""Playing one block of a vectorized run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ...capture.rules import Warn
from ...capture.vector.block import NO_ROW, SLOT_SHIFT, VectorBlock, first_episodes, slot_and_turn
from ...errors import RollmillError, describe
from ...model.columns import Array
from ...units import format_duration
from ..policies.hosted import EpisodeStart
from ..policies.whole_batch import BatchActor, RandomActor, ReplyLost, actor_for
from ..watchdog import Hung, Watchdog
from .batched_env import BatchedEnv
from .player import PolicyClients
from .script import TaskScript
from .separate_envs import USER_ERRORS


class BlockFailed(Exception):
    """The user's environment or policy raised or hung."""


class PlayAgain(Exception):
    """The simulator has only now shown how it resets, which the policy has to know from the start."""


class BlockPlayer:
    """Holds a worker's simulator and policy. Every slot plays on until the last wanted episode has ended.

    What is wanted decides only what is kept, so an episode is the same whichever others are played with it.
    """

    def __init__(self, policies: PolicyClients, is_random: bool, watchdog: Watchdog, warn: Warn) -> None:
        self._policies, self._is_random, self._watchdog, self._warn = policies, is_random, watchdog, warn
        self._env: BatchedEnv | None = None

    def prepare(self, script: TaskScript) -> BatchedEnv:
        """Make a task's simulator and policy, before any episode can be blamed."""
        if self._env and self._env.recipe is not script.env:
            self.close_env()
        with script.task.named_in_errors():
            self._env = self._env or BatchedEnv(script, self._warn)
        self._watchdog.beats += 1
        self._policies.client(self._env.spaces)
        return self._env

    def play(self, script: TaskScript, first: int, wanted: Array, *, checks_seed: bool) -> Iterator[VectorBlock]:
        """The steps of the block that begins with episode `first`. `wanted` has a flag for each turn and slot."""
        env, width = self.prepare(script), wanted.shape[1]
        selection, copied = _WantedEpisodes(wanted), list[VectorBlock]()
        culprit, where = "The environment", "at the reset"

        def start_of(slot: int) -> EpisodeStart:
            return script.start(first + int(slot_and_turn(tracker.episodes[slot])[1]) * width + slot)

        try:
            if checks_seed:
                env.check_seed(script, first)
            env.reset(script, first, copied.append)
            tracker, actor = env.observer.tracker, self._actor(env, script.start(first))
            tracker.instruct(script.task.instruction)
            for step in itertools.count():
                culprit, where = "The policy", f"at step {step}"
                beginning = np.flatnonzero(tracker.rows == 0)
                if len(beginning):
                    actor.begin(beginning, start_of)
                actions, extras = actor.act(env.observations)
                culprit, was_undecided = "The environment", tracker.is_undecided
                env.step(actions, extras, is_last=step + 1 == script.env.max_steps)
                self._watchdog.beats += 1
                if was_undecided:
                    raise PlayAgain
                yield from map(selection.apply, copied)
                copied.clear()
                if not selection.missing:
                    return
        except (RollmillError, ReplyLost, PlayAgain):
            raise
        except USER_ERRORS as error:
            self.close_env()
            what = f"raised {describe(error)}"
            if isinstance(error, Hung):
                what = f"hung for {format_duration(self._watchdog.seconds)}"
            raise BlockFailed(f"{culprit} {what} {where} of its block") from error

    def _actor(self, env: BatchedEnv, start: EpisodeStart) -> BatchActor:
        if self._is_random:
            return RandomActor(env.spaces[1], env.observer.size, start.space_seed)
        client = self._policies.client(env.spaces)
        client.spaces[1].seed(start.space_seed)
        return actor_for(client, env.observer.size, self._watchdog, self._warn)

    def close_env(self) -> None:
        self._watchdog.beats += 1
        if self._env:
            self._env.close()
        self._env = None

    def close(self) -> None:
        self.close_env()
        self._policies.close()


class _WantedEpisodes:
    """Keeps the wanted episodes of a block, and spares the work on a slot's episodes after its last wanted one."""

    def __init__(self, wanted: Array) -> None:
        self._wanted, self.missing = wanted.copy(), int(wanted.sum())
        turns = np.where(wanted, np.arange(len(wanted))[:, np.newaxis], -1).max(axis=0)
        self._last = first_episodes(wanted.shape[1]) + turns

    def apply(self, block: VectorBlock) -> VectorBlock:
        for place, entry in enumerate(block.entries):
            is_after = entry.episodes > self._last[entry.episodes >> SLOT_SHIFT]
            if is_after.any():
                block.entries[place] = entry._replace(rows=np.where(is_after, NO_ROW, entry.rows))
        for place, endings in enumerate(block.endings):
            endings = endings.take(endings.episodes <= self._last[endings.episodes >> SLOT_SHIFT])
            slots, turns = slot_and_turn(endings.episodes)
            is_wanted = self._wanted[turns, slots]
            self.missing -= int(is_wanted.sum())
            block.endings[place] = endings._replace(steps=endings.steps * is_wanted)
        return block
