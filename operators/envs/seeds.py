"""Each episode's seeds, from the run's seed and the episode's number alone."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from gymnasium import spaces

MAX_EPISODES = 2**31  # Also the range of a seed, as many simulators take only a signed 32-bit one.


class Seeds:
    """A permutation chosen by the run's seed and a purpose, so no two episodes of a run share a seed."""

    def __init__(self, seed: int, purpose: str) -> None:
        self._factor, self._offset = divmod(xxhash.xxh3_64_intdigest(f"{purpose}/{seed}".encode()), 2**32)
        self._factor |= 1

    def __getitem__(self, number: int) -> int:
        mixed = (self._factor * number + self._offset) % MAX_EPISODES
        return (mixed ^ mixed >> 15) * 0x2545F491 % MAX_EPISODES


def seed_global_generators(seed: int) -> None:
    """For policies and environments that draw from them."""
    random.seed(seed)
    np.random.seed(seed)
    torch = sys.modules.get("torch")
    if torch:
        torch.manual_seed(seed)


@contextlib.contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Put the global generators back afterwards, for a job that runs in the user's own process."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch = sys.modules.get("torch")
        if torch:
            stack.enter_context(torch.random.fork_rng(devices=[]))
        yield


class GeneratorStates:
    """The global generators and an action space's as they stand, so that episodes can take turns with them."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = sys.modules.get("torch")
        if self._torch:
            self._torch_state = self._torch.get_rng_state()
        self._of_spaces = [(each.np_random.bit_generator.state, each) for each in _with_members(space)]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        if self._torch:
            self._torch.set_rng_state(self._torch_state)
        for state, space in self._of_spaces:
            space.np_random.bit_generator.state = state


def _with_members(space: spaces.Space[Any]) -> Iterator[spaces.Space[Any]]:
    yield space
    members = getattr(space, "spaces", ())
    if isinstance(members, dict):
        members = members.values()
    for member in members:
        yield from _with_members(member)
