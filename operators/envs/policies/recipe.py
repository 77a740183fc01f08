"""How to make a policy, in this process or another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

from ...errors import UserCodeError, describe
from ...model.spaces import AnySpace
from ...options import UserCode
from ...storage import ScratchFolder
from ...user_code import loading
from ..adapters.parallel import AgentActions
from ..checkpoint import Checkpoint
from ..seeds import Seeds, seed_global_generators
from .sb3 import Sb3Policy, is_algorithm

Spaces: TypeAlias = tuple[AnySpace, AnySpace]  # Of observations and of actions.


class OutsideServer(Protocol):
    """A server that the user runs."""

    def check(self) -> None:
        """Raise unless it answers in its protocol."""

    def policy(self, spaces: Spaces, execute_steps: int) -> Any:
        """A batched policy that asks it, with `close` and `steps_at_once`, the length of the chunks that it returns."""


@dataclass(frozen=True)
class PolicyRecipe:
    """A policy's factory and arguments. Without a factory, actions are random."""

    factory: UserCode | None
    kwargs: Mapping[str, Any]
    checkpoint: Checkpoint | None
    seed: int  # The run's.
    execute_steps: int | None  # None if the policy returns single actions.
    server: OutsideServer | None = None  # With it, `factory` is its URL.

    def arguments(self, scratch: ScratchFolder) -> dict[str, Any]:
        """The factory's keywords. A checkpoint is fetched for them."""
        if self.checkpoint:
            return {**self.kwargs, "checkpoint": self.checkpoint.fetch(scratch)}
        return dict(self.kwargs)

    def make(self, spaces: Spaces, arguments: Mapping[str, Any]) -> Any:
        action_space = spaces[1]
        if self.factory is None:
            if isinstance(action_space, AgentActions):
                return action_space.sample_for
            return lambda observation: action_space.sample()
        factory, name = loading.load(self.factory, "policy"), loading.name_of(self.factory)
        if is_algorithm(factory):
            factory = partial(Sb3Policy, factory)
        seed_global_generators(Seeds(self.seed, "policy")[-1])
        action_space.seed(Seeds(self.seed, "action space")[-1])
        try:
            policy = factory(*spaces, **arguments)
        except (Exception, SystemExit) as error:
            if getattr(factory, "func", None) is Sb3Policy:
                raise UserCodeError(
                    f"Loading the checkpoint with {name!r} raised {describe(error)}. Check that this algorithm "
                    "saved it, for this environment with the same wrappers."
                ) from error
            raise UserCodeError(
                f"Making the policy {name!r} raised {describe(error)}. It is called as "
                f"factory(observation_space, action_space{''.join(f', {key}=...' for key in arguments)}), and must "
                "return the policy. --debug shows the traceback."
            ) from error
        if not callable(getattr(policy, "act", policy)):
            raise UserCodeError(
                f"The policy factory {name!r} returned a {type(policy).__name__}. Expected "
                "a function of one observation, or an object with reset(slots, seeds) and act(observations, slots)."
            )
        return policy
