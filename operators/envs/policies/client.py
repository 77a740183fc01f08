"""How a worker asks a policy: one of its own, which answers at once, or replicas, which answer later."""

from __future__ import annotations

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import xxhash

from ...capture.vector_rows import on_host
from ...model.json_values import to_json
from ...model.spaces import space_to_plain
from .hosted import EpisodeStart, HostedPolicy
from .recipe import Spaces
from .service import PolicyReply, PolicyRequest


class Replica(Protocol):
    """A `PolicyService`, here or on an actor. A reply raises if its actor died."""

    def submit(self, request: PolicyRequest) -> Future[PolicyReply]: ...

    def restart(self) -> None: ...


@dataclass(eq=False)
class Question:
    """Observations that a policy has been given."""

    slots: list[int]
    reply: Future[PolicyReply]
    replica: Replica | None = None
    asked_at: float = field(default_factory=time.monotonic)


class PolicyClient(Protocol):
    """A policy for one pair of spaces."""

    spaces: Spaces

    def begin(self, slot: int, start: EpisodeStart) -> None: ...

    def ask(self, slots: list[int], observations: list[Any]) -> list[Question]: ...

    def forget(self) -> None:
        """The episodes in play are given up, though some may await a reply."""


class LocalClient:
    """The worker's own policy. What it raises comes out of `begin` and `ask`."""

    def __init__(self, hosted: HostedPolicy) -> None:
        self.hosted, self.spaces = hosted, hosted.spaces

    def begin(self, slot: int, start: EpisodeStart) -> None:
        self.hosted.reset([slot], [start])

    def ask(self, slots: list[int], observations: list[Any]) -> list[Question]:
        reply: Future[PolicyReply] = Future()
        reply.set_result(PolicyReply(self.hosted.choose(observations, slots), {}))
        return [Question(slots, reply)]

    def forget(self) -> None:
        pass


class ServedClient:
    """Replicas of a policy. An episode stays with one, which holds its state."""

    def __init__(self, replicas: Sequence[Replica], spaces: Spaces) -> None:
        self.spaces, self._kind, self._replicas = spaces, kind_of(spaces), replicas
        first = secrets.randbelow(len(replicas))  # Not the same for all workers, which may each play one episode.
        self._turns = itertools.islice(itertools.cycle(range(len(replicas))), first, None)
        self.forget()

    def begin(self, slot: int, start: EpisodeStart) -> None:
        self._starts[slot] = start  # It travels with the first observation.
        self._replica_of[slot] = next(self._turns)

    def ask(self, slots: list[int], observations: list[Any]) -> list[Question]:
        shares: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        for slot, observation in zip(slots, observations, strict=True):
            shares[self._replica_of[slot]][slot] = on_host(observation)
        return [self._ask(self._replicas[number], share) for number, share in shares.items()]

    def _ask(self, replica: Replica, observations: dict[int, Any]) -> Question:
        slots = list(observations)
        starts = {slot: self._starts.pop(slot) for slot in slots if slot in self._starts}
        spaces = None
        if starts:
            spaces = self.spaces
        request = PolicyRequest(self._name, slots, list(observations.values()), starts, self._kind, spaces)
        return Question(slots, replica.submit(request), replica)

    def forget(self) -> None:
        self._name = secrets.token_hex(8)  # So that no request still on its way is taken for a new episode's.
        self._starts: dict[int, EpisodeStart] = {}
        self._replica_of: dict[int, int] = {}


def kind_of(spaces: Spaces) -> str:
    """What tasks must have in common to share a policy. Bounds of observations often differ, and do not count."""
    described = [_without_bounds(space_to_plain(spaces[0])), space_to_plain(spaces[1])]
    return xxhash.xxh3_64_hexdigest(to_json(described).encode())


def _without_bounds(plain: Any) -> Any:
    if isinstance(plain, list):
        return list(map(_without_bounds, plain))
    if not isinstance(plain, dict):
        return plain
    if plain.get("type") == "Box":
        return [plain["dtype"], plain["shape"]]
    return {key: _without_bounds(value) for key, value in plain.items()}
