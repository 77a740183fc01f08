"""Playing episodes: the user's environments and policy, and the loops that step them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ...operators.capture.assembler import Warn
from ...operators.capture.copying import IMMUTABLE
from ...operators.capture.episode_buffer import BLOCK_BYTES, Block, EpisodeBuffer, check_renders, with_extras
from ...operators.capture.vector_rows import on_host, row_of
from ...operators.envs.policy import PolicyOutput
from ...operators.envs.recipe import AnyEnv
from ...operators.envs.seeds import Seeds, seed_global_generators
from ...operators.envs.watchdog import Hung, Watchdog
from ...operators.errors import UserCodeError, describe
from ...operators.storage import ScratchFolder
from ...operators.units import format_duration
from ...operators.user_code import loading
from .recipe import CollectRecipe

_ENVIRONMENT, _POLICY = "The environment", "The policy"
_USER_ERRORS = (Exception, SystemExit, Hung)  # Some simulators call `sys.exit` on an error.


class Receiver(Protocol):
    """Where a player gets episode numbers, and leaves what became of them."""

    def next_number(self) -> int | None: ...

    def add(self, block: Block) -> None: ...

    def fail(self, number: int, buffer: EpisodeBuffer | None, reason: str, cause: BaseException) -> None: ...

    def should_abandon(self) -> bool: ...


@dataclass(slots=True)
class _Playing:
    """An episode that is being played."""

    number: int
    buffer: EpisodeBuffer | None = None
    observation: Any = None


class Player:
    """Holds the environments and the policy, and plays the episodes that a receiver asks for."""

    def __init__(self, recipe: CollectRecipe, slots: int, watchdog: Watchdog, warn: Warn) -> None:
        self._recipe, self._watchdog, self.warn = recipe, watchdog, warn
        self._env_seeds, self._space_seeds, self._policy_seeds = (
            Seeds(recipe.seed, purpose) for purpose in ("environment", "action space", "policy")
        )
        self._envs: dict[int, AnyEnv] = {}
        self._culprit = _ENVIRONMENT
        self.env = self._env(0)
        if recipe.render:
            check_renders(self.env)
        self.spaces = self.env.observation_space, self.env.action_space
        self._scratch: ScratchFolder | None = None
        self._policy = self._make_policy()
        self._is_batched = hasattr(self._policy, "act")
        if not self._is_batched and hasattr(self._policy, "reset"):
            warn(
                "reset",
                "The policy has `reset` but no `act`, so it is called as a function and never reset: its state carries "
                "over between episodes. Give it reset(slots, seeds) and act(observations, slots).",
            )
        self.slots = 1
        if self._is_batched:
            self.slots = slots
        self.block_bytes = max(2**16, min(BLOCK_BYTES, 16 * BLOCK_BYTES // self.slots))

    def _env(self, slot: int) -> AnyEnv:
        if slot not in self._envs:
            seed_global_generators(self._env_seeds[-1])  # What is drawn on construction is then alike everywhere.
            self._envs[slot] = self._recipe.env.make()
            self._watchdog.beats += 1
        return self._envs[slot]

    def _make_policy(self) -> Any:
        recipe, action_space = self._recipe, self.spaces[1]
        if recipe.policy is None:
            return lambda observation: action_space.sample()
        factory, kwargs = loading.load(recipe.policy, "policy"), dict(recipe.policy_kwargs)
        if recipe.checkpoint:
            self._scratch = ScratchFolder()
            self._watchdog.is_paused = True
            kwargs["checkpoint"] = recipe.checkpoint.fetch(self._scratch)
            self._watchdog.is_paused = False
        seed_global_generators(self._policy_seeds[-1])
        action_space.seed(self._space_seeds[-1])
        try:
            policy = factory(*self.spaces, **kwargs)
        except (Exception, SystemExit) as error:
            raise UserCodeError(
                f"Making the policy {loading.name_of(recipe.policy)!r} raised {describe(error)}. It is called as "
                f"factory(observation_space, action_space{''.join(f', {key}=...' for key in kwargs)}), and must "
                "return the policy. --debug shows the traceback."
            ) from error
        if not callable(getattr(policy, "act", policy)):
            raise UserCodeError(
                f"The policy factory {loading.name_of(recipe.policy)!r} returned a {type(policy).__name__}. Expected "
                "a function of one observation, or an object with reset(slots, seeds) and act(observations, slots)."
            )
        return policy

    def play(self, receiver: Receiver) -> None:
        if self._is_batched:
            _Batches(self, receiver).run()
            return
        for number in iter(receiver.next_number, None):
            self.play_alone(number, receiver)

    def play_alone(self, number: int, receiver: Receiver, *, may_retry: bool = True) -> bool:
        """Play one episode by itself, and return whether it went well at the first attempt."""
        episode = _Playing(number)
        try:
            if self._is_batched:
                self.begin(0, episode, receiver)
                while not self.step_together({0: episode}) and not receiver.should_abandon():
                    pass
            else:
                self._play(episode, receiver)
        except _USER_ERRORS as error:
            self._fail(episode, error, receiver, may_retry=may_retry)
            return False
        return True

    def _play(self, episode: _Playing, receiver: Receiver) -> None:
        buffer = self.begin(0, episode, receiver)
        step, policy, watchdog, observation = self._stepper(0), self._policy, self._watchdog, episode.observation
        while True:
            self._culprit = _POLICY
            kept = action = policy(observation)
            extras = None
            if type(action) not in IMMUTABLE:
                if type(action) is PolicyOutput:
                    action, extras = action.action, buffer.copy(action.extras)
                if type(action) is not np.ndarray:
                    action = on_host(action)
                kept = buffer.copy(action)
            self._culprit = _ENVIRONMENT
            outcome = step(action)
            buffer.add(kept, outcome, extras)
            watchdog.beats += 1
            if outcome[2] or outcome[3]:
                buffer.end(complete=True)
                return
            if not watchdog.beats % 16 and receiver.should_abandon():
                return
            observation = outcome[0]

    def _stepper(self, slot: int) -> Callable[[object], Any]:
        env = self._envs[slot]
        if not self._recipe.render:
            return env.step

        def step(action: object) -> Any:
            *outcome, info = env.step(action)
            return *outcome, with_extras(info, env.render(), False)

        return step

    def begin(self, slot: int, episode: _Playing, receiver: Receiver) -> EpisodeBuffer:
        self._culprit = _ENVIRONMENT
        env, number, recipe = self._env(slot), episode.number, self._recipe
        seed = self._env_seeds[number]
        seed_global_generators(seed)
        self.spaces[1].seed(self._space_seeds[number])
        episode.observation, info = env.reset(seed=seed)
        if recipe.render:
            info = with_extras(info, env.render(), False)
        buffer = EpisodeBuffer(
            receiver.add, str(number), episode.observation, info, seed, recipe.instruction, self.block_bytes
        )
        episode.buffer = buffer
        if self._is_batched and hasattr(self._policy, "reset"):
            self._culprit = _POLICY
            self._policy.reset([slot], [self._policy_seeds[number]])
        self._watchdog.beats += 1
        return buffer

    def step_together(self, episodes: dict[int, _Playing]) -> list[int]:
        """One step of every episode. Returns the slots of those that ended."""
        self._culprit = _POLICY
        slots = list(episodes)
        actions = self._policy.act(_batched([episode.observation for episode in episodes.values()]), slots)
        extras = None
        if type(actions) is PolicyOutput:
            actions, extras = actions.action, on_host(actions.extras)
        actions = on_host(actions)
        if type(actions) not in (dict, tuple) and len(actions) != len(slots):
            raise ValueError(f"act gave {len(actions)} actions for {len(slots)} observations")
        chosen = [
            (row_of(actions, row, self.spaces[1]), extras and row_of(extras, row, None)) for row in range(len(slots))
        ]
        self._culprit = _ENVIRONMENT
        ended = []
        for slot, (action, extra) in zip(slots, chosen, strict=True):
            episode, action = episodes[slot], on_host(action)
            assert episode.buffer is not None
            kept, extra = episode.buffer.copy(action), episode.buffer.copy(extra)
            outcome = self._stepper(slot)(action)
            episode.buffer.add(kept, outcome, extra)
            episode.observation = outcome[0]
            self._watchdog.beats += 1
            if outcome[2] or outcome[3]:
                episode.buffer.end(complete=True)
                ended.append(slot)
        return ended

    def _fail(self, episode: _Playing, error: BaseException, receiver: Receiver, *, may_retry: bool) -> None:
        """Fail an episode, though a hang gets a second chance. An environment to blame is made anew."""
        self._watchdog.beats += 1
        culprit = self._culprit
        step = "at the reset"
        if episode.buffer:
            step = f"at step {episode.buffer.num_steps}"
        if culprit == _ENVIRONMENT:
            self.close()
        if not isinstance(error, Hung):
            receiver.fail(episode.number, episode.buffer, f"{culprit} raised {describe(error)} {step}", error)
        elif may_retry:
            self.play_alone(episode.number, receiver, may_retry=False)
        else:
            reason = f"{culprit} hung for {format_duration(self._watchdog.seconds)} {step}, twice"
            receiver.fail(episode.number, episode.buffer, reason, error)

    def close(self) -> None:
        while self._envs:
            self._watchdog.beats += 1
            with contextlib.suppress(*_USER_ERRORS):
                self._envs.popitem()[1].close()
        self._watchdog.beats += 1


class _Batches:
    """Keeps every slot playing. After an error, their episodes are repeated one by one, to find the culprit."""

    def __init__(self, player: Player, receiver: Receiver) -> None:
        self._player, self._receiver = player, receiver
        self._episodes: dict[int, _Playing] = {}

    def run(self) -> None:
        player, episodes = self._player, self._episodes
        while not self._receiver.should_abandon():
            try:
                self._fill()
                if not episodes:
                    return
                for slot in player.step_together(episodes):
                    del episodes[slot]
            except _USER_ERRORS as error:
                self._repeat_alone(error)

    def _repeat_alone(self, error: BaseException) -> None:
        player, receiver = self._player, self._receiver
        hung = isinstance(error, Hung)
        player.close()
        numbers = sorted(
            episode.number
            for episode in self._episodes.values()
            if not episode.buffer or episode.buffer.complete is None
        )
        self._episodes.clear()
        went_well = [
            not receiver.should_abandon() and player.play_alone(number, receiver, may_retry=not hung)
            for number in numbers
        ]
        if all(went_well):
            what = "hung"
            if not hung:
                what = f"raised {describe(error)}"
            player.warn(
                "batch",
                f"A batch of {len(numbers)} {what}, and its episodes went "
                "well one by one. If that keeps happening the run is slow: mend it, or lower --envs-per-worker.",
            )

    def _fill(self) -> None:
        if len(self._episodes) == self._player.slots:
            return
        for slot in range(self._player.slots):
            if slot not in self._episodes:
                number = self._receiver.next_number()
                if number is None:
                    return
                self._episodes[slot] = _Playing(number)
                self._player.begin(slot, self._episodes[slot], self._receiver)


def _batched(observations: Sequence[Any]) -> Any:
    """Arrays are stacked, inside dicts and tuples too. Text, and arrays of several shapes, stay in a list."""
    first = observations[0]
    if isinstance(first, dict):
        return {key: _batched([observation[key] for observation in observations]) for key in first}
    if type(first) is tuple and len(set(map(len, observations))) == 1:
        return tuple(_batched(members) for members in zip(*observations, strict=True))
    if isinstance(first, str):
        return list(observations)
    try:
        return np.array([on_host(observation) for observation in observations])
    except ValueError:
        return list(observations)
