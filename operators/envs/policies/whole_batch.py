"""Choosing the actions of every slot of a batched simulator at once."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, Protocol

from gymnasium.vector.utils import batch_space

from ...capture.rules import Warn
from ...capture.vector.batches import by_key
from ...capture.vector_rows import on_host, row_of
from ...model.columns import Array
from ...model.spaces import AnySpace
from ...units import format_duration
from ..policy import PolicyOutput
from ..watchdog import Watchdog
from .client import LocalClient, PolicyClient, Question
from .hosted import EpisodeStart, HostedPolicy, stacked
from .service import PolicyReply

StartOf = Callable[[int], EpisodeStart]  # By slot.


class ReplyLost(Exception):
    """A served policy did not answer, so its state for the episodes in play is in doubt."""

    def __init__(self, reply: PolicyReply) -> None:
        self.reply = reply


class BatchActor(Protocol):
    """A policy, for the length of one block."""

    def begin(self, slots: Array, start_of: StartOf) -> None: ...

    def act(self, observations: Any) -> PolicyOutput: ...


class RandomActor:
    """Draws a whole batch at once."""

    def __init__(self, space: AnySpace, width: int, seed: int) -> None:
        self._space = batch_space(space, width)
        self._space.seed(seed)

    def begin(self, slots: Array, start_of: StartOf) -> None:
        pass

    def act(self, observations: Any) -> PolicyOutput:
        return PolicyOutput(self._space.sample(), {})


class DirectActor:
    """A policy that takes the simulator's batch as it is, and whose actions stay on their device."""

    def __init__(self, hosted: HostedPolicy, width: int) -> None:
        self._hosted, self._slots = hosted, list(range(width))
        self._is_checked = False

    def begin(self, slots: Array, start_of: StartOf) -> None:
        if hasattr(self._hosted.policy, "reset"):
            self._hosted.reset(slots.tolist(), list(map(start_of, slots.tolist())))

    def act(self, observations: Any) -> PolicyOutput:
        output = self._hosted.policy.act(observations, self._slots.copy())
        if not self._is_checked:
            self._is_checked = True
            self._hosted.check_batch(output, len(self._slots))
        if type(output) is PolicyOutput:
            return output
        return PolicyOutput(output, {})


class AskingActor:
    """A policy that answers slot by slot: a function, one that gives chunks, or one that is served."""

    def __init__(self, client: PolicyClient, width: int, watchdog: Watchdog, warn: Warn) -> None:
        client.forget()
        self._client, self._watchdog, self._warn = client, watchdog, warn
        self._plans: list[deque[Any]] = [deque() for _ in range(width)]
        self._extras: list[Any] = [None] * width

    def begin(self, slots: Array, start_of: StartOf) -> None:
        for slot in slots.tolist():
            self._plans[slot].clear()
            self._client.begin(slot, start_of(slot))

    def act(self, observations: Any) -> PolicyOutput:
        slots = [slot for slot, plan in enumerate(self._plans) if not plan]
        if slots:
            observations = on_host(observations)
            rows = [row_of(observations, slot, self._client.spaces[0]) for slot in slots]
            for question in self._client.ask(slots, rows):
                for slot, choice in zip(question.slots, self._reply(question).choices, strict=True):
                    self._plans[slot].extend(choice.actions)
                    self._extras[slot] = copy.copy(choice.extras)
        return PolicyOutput(stacked([plan.popleft() for plan in self._plans]), by_key(self._extras))

    def _reply(self, question: Question) -> PolicyReply:
        watchdog = self._watchdog
        watchdog.is_paused = True  # A silent replica is no reason to interrupt this worker.
        wait([question.reply], watchdog.seconds or None)
        watchdog.beats += 1
        watchdog.is_paused = False
        if not question.reply.done():
            if question.replica:
                question.replica.restart()
            silence = f"did not answer within --step-timeout, {format_duration(watchdog.seconds)}"
            raise ReplyLost(PolicyReply([], {}, silence))
        if question.reply.exception():
            raise ReplyLost(PolicyReply([], {}, "died", str(question.reply.exception())))
        reply = question.reply.result()
        if reply.trouble:
            raise ReplyLost(reply)
        for subject, message in reply.warnings.items():
            self._warn(subject, message)
        return reply


def actor_for(client: PolicyClient, width: int, watchdog: Watchdog, warn: Warn) -> BatchActor:
    if isinstance(client, LocalClient) and client.hosted.is_batched and not client.hosted.execute_steps:
        return DirectActor(client.hosted, width)
    return AskingActor(client, width, watchdog, warn)
