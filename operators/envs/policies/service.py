"""One replica of a policy: it gathers the requests of many workers into batches."""

from __future__ import annotations

import threading
import time
import traceback
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import RollmillError, describe
from ...storage import ScratchFolder
from ..policy import PolicyError
from .hosted import Choice, EpisodeStart, HostedPolicy
from .recipe import PolicyRecipe, Spaces

# How long a batch may wait to fill: this, or this share of the time that the last one took.
_PATIENCE_SECONDS, _PATIENCE_SHARE = 0.01, 0.2


class PolicyRequest(NamedTuple):
    """An observation from each of some slots of one worker."""

    client: str
    slots: list[int]
    observations: list[Any]
    starts: dict[int, EpisodeStart]  # Of the slots whose episode begins with this observation.
    kind: str  # Requests of one kind have the same spaces, and so share a policy.
    spaces: Spaces | None  # They travel with every start.


class PolicyReply(NamedTuple):
    """A choice for each slot, or else the trouble that there was."""

    choices: list[Choice]
    warnings: dict[str, str]
    trouble: str | None = None
    trace: str = ""
    is_final: bool = False  # Another attempt would meet the same trouble.

    def as_error(self, episodes: str, attempts: int) -> PolicyError:
        """Trouble that ends the run."""
        message = str(self.trouble)
        if not self.is_final:
            message = (
                f"The served policy {self.trouble}, at the last of {attempts} attempts at {episodes}. "
                "Mend it and run again; --debug shows the traceback."
            )
        error = PolicyError(f"{message}\nWhat was finished is committed, and no episode counts as failed.")
        error.add_note(self.trace)
        return error


@dataclass(eq=False)
class _QueuedRequest:
    request: PolicyRequest
    places: list[int]  # Its slots, as the policy knows them.
    reply: Future[PolicyReply] = field(default_factory=Future)
    choices: list[Choice] = field(default_factory=list)  # A request may span batches.

    @property
    def rows_left(self) -> range:
        return range(len(self.choices), len(self.places))


class PolicyService:
    """Runs the policy on a thread of its own, while the next batch gathers. `submit` may be called from any thread."""

    def __init__(self, recipe: PolicyRecipe, max_batch: int) -> None:
        self._recipe, self._max_batch = recipe, max_batch
        self._scratch = ScratchFolder()
        self._policies: dict[str, HostedPolicy] = {}
        self._spaces: dict[str, Spaces] = {}
        self._places: dict[tuple[str, int], int] = {}
        self._warnings: dict[str, str] = {}
        self._changed = threading.Condition()
        self._queue: deque[_QueuedRequest] = deque()
        self._queued_rows = 0
        self._answered_at: dict[int, float] = {}
        self._turnarounds: deque[float] = deque(maxlen=32)  # From a reply to the same slot's next request.
        self._is_closed = False
        threading.Thread(target=self._serve, name="rollmill-policy", daemon=True).start()

    def submit(self, request: PolicyRequest) -> Future[PolicyReply]:
        with self._changed:
            for slot in request.starts:
                self._places.setdefault((request.client, slot), len(self._places))
            if request.spaces:
                self._spaces.setdefault(request.kind, request.spaces)
            queued = _QueuedRequest(request, [self._places.get((request.client, slot), -1) for slot in request.slots])
            if -1 in queued.places:
                queued.reply.set_result(PolicyReply([], {}, "died"))  # This replica replaces the one that knew it.
                return queued.reply
            if queued.places[0] in self._answered_at:
                self._turnarounds.append(time.monotonic() - self._answered_at[queued.places[0]])
            self._queue.append(queued)
            self._queued_rows += len(queued.places)
            self._changed.notify()
        return queued.reply

    def restart(self) -> None:
        """A thread cannot be ended. Only clients of outside servers run on one in a worker, and they time out."""

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _serve(self) -> None:
        rows, seconds = 0, 0.0
        while True:
            batch = self._gather(rows, max(_PATIENCE_SECONDS, _PATIENCE_SHARE * seconds))
            if not batch:
                break
            try:
                policy = self._policy_for(batch[0][0].request.kind)
                started = time.monotonic()
                choices = _choose(policy, batch)
            except (Exception, SystemExit) as error:
                self._refuse(batch, error)
                continue
            seconds = time.monotonic() - started
            with self._changed:
                rows = self._queued_rows  # Those of this batch, and those that came meanwhile.
                self._answer(batch, choices)
        for policy in self._policies.values():
            if self._recipe.server:
                policy.policy.close()
        self._scratch.remove()

    def _gather(self, expected: int, patience: float) -> list[tuple[_QueuedRequest, int]]:
        """The rows of the next batch. Waiting for the slots just answered pays only if they are quick to come back."""
        wanted = min(expected, self._max_batch)
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            turnarounds = sorted(self._turnarounds) or [0.0]
            if turnarounds[len(turnarounds) // 4] < patience:
                self._changed.wait_for(lambda: self._queued_rows >= wanted, patience)
            if self._is_closed:
                return []
            kind = self._queue[0].request.kind
            rows = [(queued, row) for queued in self._queue if queued.request.kind == kind for row in queued.rows_left]
            return rows[: self._max_batch]

    def _policy_for(self, kind: str) -> HostedPolicy:
        if kind not in self._policies:
            recipe, spaces = self._recipe, self._spaces[kind]
            steps = recipe.execute_steps
            if recipe.server:
                policy = recipe.server.policy(spaces, steps or 1)
                steps = policy.steps_at_once
            else:
                policy = recipe.make(spaces, recipe.arguments(self._scratch))
            warn = self._warnings.setdefault
            self._policies[kind] = HostedPolicy(policy, spaces, steps, warn, is_shared=True)
        return self._policies[kind]

    def _answer(self, batch: list[tuple[_QueuedRequest, int]], choices: list[Choice]) -> None:
        now = time.monotonic()
        for (queued, row), choice in zip(batch, choices, strict=True):
            queued.choices.append(choice)
            self._answered_at[queued.places[row]] = now
            if not queued.rows_left:
                self._queue.remove(queued)
                queued.reply.set_result(PolicyReply(queued.choices, dict(self._warnings)))
        self._queued_rows -= len(batch)

    def _refuse(self, batch: list[tuple[_QueuedRequest, int]], error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        reply = PolicyReply([], {}, f"raised {describe(error)}", trace)
        if isinstance(error, RollmillError):
            reply = PolicyReply([], {}, str(error), trace, is_final=True)
        with self._changed:
            for queued in {queued for queued, _ in batch}:
                self._queue.remove(queued)
                self._queued_rows -= len(queued.rows_left)
                queued.reply.set_result(reply)


def _choose(policy: HostedPolicy, batch: list[tuple[_QueuedRequest, int]]) -> list[Choice]:
    starts = {}
    for queued, row in batch:
        start = queued.request.starts.get(queued.request.slots[row])
        if start:
            starts[queued.places[row]] = start
    if starts:
        policy.reset(list(starts), list(starts.values()))
    observations = [queued.request.observations[row] for queued, row in batch]
    return policy.choose(observations, [queued.places[row] for queued, row in batch])
