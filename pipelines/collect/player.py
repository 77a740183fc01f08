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
_MISHAPS = (Exception, SystemExit, Hung)  # Some simulators call `sys.exit` on an error.


class Receiver(Protocol):
    """Where a player gets episode numbers, and leaves what became of them."""

    def next_number(self) -> int | None: ...

    def add(self, block: Block) -> None: ...

    def fail(self, number: int, take: EpisodeBuffer | None, reason: str, cause: BaseException) -> None: ...

    def should_abandon(self) -> bool: ...


@dataclass(slots=True)
class _Game:
    number: int
    take: EpisodeBuffer | None = None
    observation: Any = None


class Player:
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
        self.slots = slots if self._is_batched else 1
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
        while (number := receiver.next_number()) is not None:
            self.play_alone(number, receiver)

    def play_alone(self, number: int, receiver: Receiver, *, may_retry: bool = True) -> bool:
        """Returns whether it went well at the first attempt."""
        game = _Game(number)
        try:
            if self._is_batched:
                self.begin(0, game, receiver)
                while not self.step_together({0: game}) and not receiver.should_abandon():
                    pass
            else:
                self._play(game, receiver)
        except _MISHAPS as error:
            self._lose(game, error, receiver, may_retry=may_retry)
            return False
        return True

    def _play(self, game: _Game, receiver: Receiver) -> None:
        take = self.begin(0, game, receiver)
        step, policy, watchdog, observation = self._stepper(0), self._policy, self._watchdog, game.observation
        while True:
            self._culprit = _POLICY
            action, extras = policy(observation), None
            kept = action
            if type(action) not in IMMUTABLE:
                if type(action) is PolicyOutput:
                    action, extras = action.action, take.copy(action.extras)
                action = action if type(action) is np.ndarray else on_host(action)
                kept = take.copy(action)
            self._culprit = _ENVIRONMENT
            outcome = step(action)
            take.add(kept, outcome, extras)
            watchdog.beats += 1
            if outcome[2] or outcome[3]:
                take.end(complete=True)
                return
            if not watchdog.beats % 16 and receiver.should_abandon():
                return
            observation = outcome[0]

    def _stepper(self, slot: int) -> Callable[[Any], Any]:
        env = self._envs[slot]
        if not self._recipe.render:
            return env.step

        def step(action: Any) -> Any:
            *outcome, info = env.step(action)
            return *outcome, with_extras(info, env.render(), False)

        return step

    def begin(self, slot: int, game: _Game, receiver: Receiver) -> EpisodeBuffer:
        self._culprit = _ENVIRONMENT
        env, number, recipe = self._env(slot), game.number, self._recipe
        seed_global_generators(self._env_seeds[number])
        self.spaces[1].seed(self._space_seeds[number])
        game.observation, info = env.reset(seed=(seed := self._env_seeds[number]))
        info = with_extras(info, env.render(), False) if recipe.render else info
        take = EpisodeBuffer(
            receiver.add, str(number), game.observation, info, seed, recipe.instruction, self.block_bytes
        )
        game.take = take
        if self._is_batched and hasattr(self._policy, "reset"):
            self._culprit = _POLICY
            self._policy.reset([slot], [self._policy_seeds[number]])
        self._watchdog.beats += 1
        return take

    def step_together(self, games: dict[int, _Game]) -> list[int]:
        """One step of every game. Returns the slots of those that ended."""
        self._culprit = _POLICY
        slots = list(games)
        actions, extras = self._policy.act(_batched([game.observation for game in games.values()]), slots), None
        if type(actions) is PolicyOutput:
            actions, extras = actions.action, on_host(actions.extras)
        actions, ended = on_host(actions), []
        if type(actions) not in (dict, tuple) and len(actions) != len(slots):
            raise ValueError(f"act gave {len(actions)} actions for {len(slots)} observations")
        chosen = [
            (row_of(actions, row, self.spaces[1]), extras and row_of(extras, row, None)) for row in range(len(slots))
        ]
        self._culprit = _ENVIRONMENT
        for slot, (action, extra) in zip(slots, chosen, strict=True):
            game, action = games[slot], on_host(action)
            assert game.take is not None
            kept, extra = game.take.copy(action), game.take.copy(extra)
            outcome = self._stepper(slot)(action)
            game.take.add(kept, outcome, extra)
            game.observation = outcome[0]
            self._watchdog.beats += 1
            if outcome[2] or outcome[3]:
                game.take.end(complete=True)
                ended.append(slot)
        return ended

    def _lose(self, game: _Game, error: BaseException, receiver: Receiver, *, may_retry: bool) -> None:
        """An environment that raised or hung may be broken, so it is made anew. A hang gets a second chance."""
        self._watchdog.beats += 1
        culprit, step = self._culprit, f"at step {game.take.num_steps}" if game.take else "at the reset"
        if culprit == _ENVIRONMENT:
            self.close()
        if not isinstance(error, Hung):
            receiver.fail(game.number, game.take, f"{culprit} raised {describe(error)} {step}", error)
        elif may_retry:
            self.play_alone(game.number, receiver, may_retry=False)
        else:
            reason = f"{culprit} hung for {format_duration(self._watchdog.seconds)} {step}, twice"
            receiver.fail(game.number, game.take, reason, error)

    def close(self) -> None:
        while self._envs:
            self._watchdog.beats += 1
            with contextlib.suppress(*_MISHAPS):
                self._envs.popitem()[1].close()
        self._watchdog.beats += 1


class _Batches:
    """Keeps every slot playing. After an error, the games in play are repeated one by one, which finds the culprit."""

    def __init__(self, player: Player, receiver: Receiver) -> None:
        self._player, self._receiver = player, receiver
        self._games: dict[int, _Game] = {}

    def run(self) -> None:
        player, games = self._player, self._games
        while not self._receiver.should_abandon():
            try:
                self._fill()
                if not games:
                    return
                for slot in player.step_together(games):
                    del games[slot]
            except _MISHAPS as error:
                self._repeat_alone(error)

    def _repeat_alone(self, error: BaseException) -> None:
        player, receiver, hung = self._player, self._receiver, isinstance(error, Hung)
        player.close()
        numbers = sorted(game.number for game in self._games.values() if not game.take or game.take.complete is None)
        self._games.clear()
        went_well = [
            not receiver.should_abandon() and player.play_alone(number, receiver, may_retry=not hung)
            for number in numbers
        ]
        if all(went_well):
            player.warn(
                "batch",
                f"A batch of {len(numbers)} {'hung' if hung else f'raised {describe(error)}'}, and its episodes went "
                "well one by one. If that keeps happening the run is slow: mend it, or lower --envs-per-worker.",
            )

    def _fill(self) -> None:
        for slot in range(self._player.slots) if len(self._games) < self._player.slots else ():
            if slot not in self._games:
                if (number := self._receiver.next_number()) is None:
                    return
                self._games[slot] = _Game(number)
                self._player.begin(slot, self._games[slot], self._receiver)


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
