"""What decides the episodes of one task, and where a player leaves them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from ...capture.episode_buffer import Block, EpisodeBuffer
from ...capture.origin import OPTIONS
from ...errors import EpisodeError
from ...model.json_values import to_json, to_plain
from ...user_code.loading import hide_secrets
from ..policies.client import PolicyClient
from ..policies.hosted import EpisodeStart
from ..recipe import EnvRecipe
from ..seeds import Seeds
from ..tasks import TASK, SuiteTask


@dataclass(frozen=True)
class TaskScript:
    """How to play any episode of a task. Tasks that hold the same `env` object share environments."""

    env: EnvRecipe
    task: SuiteTask
    seed: int
    render: bool

    @cached_property
    def _seeds(self) -> list[Seeds]:
        """They follow from the task's name, so that other tasks may come and go."""
        suffix = ""
        if self.task.name is not None:
            suffix = f" of {self.task.name}"
        return [Seeds(self.seed, purpose + suffix) for purpose in ("environment", "action space", "policy")]

    def start(self, number: int) -> EpisodeStart:
        env, space, policy = self._seeds
        return EpisodeStart(env[number], space[number], policy[number], self.task)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """That of each episode. It holds the options of the reset for `replay`, as far as JSON can."""
        if self.task.name is None:
            return {}
        metadata = {TASK: self.task.name, **self.task.metadata}
        for key, value in self.task.options.items():
            try:
                plain = hide_secrets(to_plain(value), str(key))
            except EpisodeError:
                continue
            metadata.setdefault(OPTIONS, {})[key] = plain
        return metadata

    def failure(self, number: int) -> dict[str, Any]:
        """What the ledger can say of an episode that was not played to its end."""
        known: dict[str, Any] = {"seed": self.start(number).env_seed}
        if self.task.name is not None:
            known["metadata"] = to_json({TASK: self.task.name})
        return known


class Receiver(Protocol):
    """Where a player gets some episode numbers of one task, and leaves what became of them."""

    script: TaskScript
    policy: PolicyClient
    checks_seed: bool  # Whether its next episode is to test that the environment honours its seed.

    def next_number(self) -> int | None: ...

    def add(self, block: Block) -> None: ...

    def drop(self, buffer: EpisodeBuffer) -> None:
        """Forget an episode that will not be finished."""

    def fail(self, number: int, reason: str, cause: BaseException) -> None: ...
