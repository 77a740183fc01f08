"""A user's policy in the process that holds it: a worker, or a replica."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...capture.assembler import Warn
from ...capture.vector_rows import on_host, row_of
from ...errors import describe
from ..policy import PolicyError, PolicyOutput
from ..seeds import GeneratorStates, seed_global_generators
from ..tasks import SuiteTask
from .actions import check_action, unroll
from .recipe import Spaces


class EpisodeStart(NamedTuple):
    """What an episode begins with."""

    env_seed: int
    space_seed: int
    policy_seed: int
    task: SuiteTask


class Choice(NamedTuple):
    """The answer to one observation: the actions to play before the policy is asked again."""

    actions: Iterable[Any]
    extras: Any


class HostedPolicy:
    """Calls either kind of policy for some slots, and checks what it returns.

    With `is_shared`, a function's episodes take turns, so each keeps its own state of the global generators.
    """

    def __init__(
        self, policy: Any, spaces: Spaces, execute_steps: int | None, warn: Warn, *, is_shared: bool = False
    ) -> None:
        self.policy, self.spaces, self.execute_steps, self._warn = policy, spaces, execute_steps, warn
        self.is_batched = hasattr(policy, "act")
        self._is_shared = is_shared
        self._generators: dict[int, GeneratorStates] = {}
        self._unchecked: set[int] = set()  # The slots whose episode has yet to get its first action.
        self._tasks_parameter = _third_parameter(getattr(policy, "reset", None))
        if not self.is_batched and hasattr(policy, "reset"):
            warn(
                "reset",
                "The policy has `reset` but no `act`, so it is called as a function and never reset: its state carries "
                "over between episodes. Give it reset(slots, seeds) and act(observations, slots).",
            )

    def reset(self, slots: list[int], starts: Sequence[EpisodeStart]) -> None:
        self._unchecked.update(slots)
        if self.is_batched and hasattr(self.policy, "reset"):
            arguments: list[Any] = [slots, [start.policy_seed for start in starts]]
            if self._takes_tasks(starts[0].task):
                arguments.append([start.task.for_policy() for start in starts])
            self.policy.reset(*arguments)
        elif not self.is_batched and self._is_shared:
            for slot, start in zip(slots, starts, strict=True):
                seed_global_generators(start.env_seed)
                self.spaces[1].seed(start.space_seed)
                self._generators[slot] = GeneratorStates(self.spaces[1])

    def _takes_tasks(self, task: SuiteTask) -> bool:
        """Outside a suite, an optional third argument of another name keeps its default."""
        parameter = self._tasks_parameter
        if parameter is None:
            return False
        return task.name is not None or parameter.name == "tasks" or parameter.default is parameter.empty

    def choose(self, observations: Sequence[Any], slots: list[int]) -> list[Choice]:
        """What to do in each slot, given one observation for each."""
        if self.is_batched:
            outputs = self._rows(self.policy.act(stacked(observations), slots), len(slots))
        else:
            outputs = list(map(self._call, observations, slots))
        space, choices = self.spaces[1], []
        for slot, (action, extras) in zip(slots, outputs, strict=True):
            if self.execute_steps:
                choices.append(Choice(unroll(action, space, self.execute_steps), extras))
                continue
            if slot in self._unchecked:  # A shape that changes later is noticed when the episode is stored.
                self._unchecked.remove(slot)
                check_action(action, space, self._warn)
            choices.append(Choice([action], extras))
        return choices

    def check_batch(self, output: Any, count: int) -> None:
        """Check what `act` returned to a caller that plays it as it is."""
        check_action(self._rows(output, count)[0].action, self.spaces[1], self._warn)

    def _call(self, observation: Any, slot: int) -> PolicyOutput:
        if self._is_shared:
            self._generators[slot].restore()
        output = self._parted(self.policy(observation))
        if self._is_shared:
            self._generators[slot] = GeneratorStates(self.spaces[1])
        return output

    def _parted(self, output: Any) -> PolicyOutput:
        """Actions and extras on the host. Those that outlive the next call are copied, as it may reuse their arrays."""
        extras = None
        if type(output) is PolicyOutput:
            output, extras = output.action, on_host(output.extras)
        parts = PolicyOutput(on_host(output), extras)  # type: ignore[arg-type]
        if self.execute_steps or self._is_shared:
            return copy.deepcopy(parts)
        return parts

    def _rows(self, output: Any, count: int) -> list[PolicyOutput]:
        actions, extras = self._parted(output)
        try:
            if type(actions) not in (dict, tuple) and len(actions) != count:
                raise PolicyError(
                    f"The policy's act gave {len(actions)} actions for {count} observations. Expected one row for "
                    "each slot, in their order."
                )
            return [
                PolicyOutput(on_host(row_of(actions, row, self.spaces[1])), extras and row_of(extras, row, None))
                for row in range(count)
            ]
        except (TypeError, IndexError, ValueError) as error:
            raise PolicyError(
                f"Expected the policy's act to give actions and extras with a row for each of {count} slots, found "
                f"{output!r:.120} ({describe(error)}). Stack them as the observations are."
            ) from error


def _third_parameter(reset: Any) -> inspect.Parameter | None:
    with contextlib.suppress(TypeError, ValueError, IndexError):
        parameter = list(inspect.signature(reset).parameters.values())[2]
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            return parameter
    return None


def stacked(observations: Sequence[Any]) -> Any:
    """Arrays are stacked, inside dicts and tuples too. Text, and arrays of several shapes, stay in a list.

    So does a member that some observations lack, such as an agent that has left, with None in their places.
    """
    first = observations[0]
    if any(observation is None for observation in observations):
        return list(observations)
    if isinstance(first, dict):
        keys = dict.fromkeys(key for observation in observations for key in observation)
        return {key: stacked([observation.get(key) for observation in observations]) for key in keys}
    if type(first) is tuple and len(set(map(len, observations))) == 1:
        return tuple(stacked(members) for members in zip(*observations, strict=True))
    if isinstance(first, str):
        return list(observations)
    try:
        return np.array([on_host(observation) for observation in observations])
    except ValueError:
        return list(observations)
