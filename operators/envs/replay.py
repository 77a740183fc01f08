"""Playing a stored episode's actions through an environment, to find where it first departs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from ..capture.agents import flags_by_agent, is_by_agent
from ..capture.copying import Copier
from ..capture.origin import OPTIONS, RANDOM_STATE, restore_random_state
from ..capture.stacking import Alternatives, form_of, split, stack
from ..errors import describe
from ..model.columns import Column
from ..model.episode import nest
from ..model.schema import is_under
from ..model.spaces import AnySpace
from .recipe import AnyEnv

_COMPARED = ("observation", "reward", "terminated", "truncated")
_LOSSY_GREY_LEVELS = 12  # Mean error, beyond what JPEG or video does to a picture.


@dataclass(frozen=True)
class Difference:
    """Where a replay departs from its recording. `step` counts actions from 0, and is None for the reset."""

    step: int | None
    column: str | None
    reason: str


@dataclass(frozen=True)
class Recording:
    """What a replay needs of a stored episode."""

    columns: Mapping[str, Column]
    lossy: frozenset[str]
    num_steps: int
    seed: int | None
    metadata: Mapping[str, Any]


def first_difference(env: AnyEnv, recording: Recording, tolerance: float) -> Difference | None:
    """Replay an episode until it departs. Infos are not compared, as they often hold timings."""
    rows = {name: _rows(column) for name, column in recording.columns.items() if name.split("/")[0] in _COMPARED}
    actions = {name: _rows(column) for name, column in recording.columns.items() if is_under(name, "action")}
    forms = {"observation": form_of(env.observation_space)}
    step = None

    def compare(outcome: Mapping[str, object]) -> Difference | None:
        leaves: dict[str, Sequence[object]] = {}
        for name, value in outcome.items():
            split(name, [Copier().copy(value)], forms.get(name), leaves, lambda *_: None)
        for name, stored in rows.items():
            if name.split("/")[0] not in outcome:
                continue
            expected = next(stored, None)
            if expected is None:
                continue
            found = stack(name, leaves.get(name, [None]), lambda *_: None)
            if found is None:
                return Difference(step, name, "the environment gave no such value")
            reason = _departure(expected, found[0], tolerance, name in recording.lossy)
            if reason:
                return Difference(step, name, reason)
        return None

    try:
        state = recording.metadata.get(RANDOM_STATE)
        if recording.seed is None and state:
            restore_random_state(env.unwrapped, state)
        observation = env.reset(seed=recording.seed, options=recording.metadata.get(OPTIONS))[0]
        difference = compare({"observation": observation})
        if difference:
            return difference
        for step in range(recording.num_steps):  # noqa: B007
            action = nest({name: next(stored) for name, stored in actions.items()})["action"]
            outcome = env.step(_as_given(action, env.action_space))
            flags: tuple[Any, Any] = outcome[2:4]
            if is_by_agent(*flags):
                flags = flags_by_agent(*flags)
            difference = compare(dict(zip(_COMPARED, (*outcome[:2], *flags), strict=True)))
            if difference:
                return difference
    except _Unreadable as error:
        raise error.args[0] from None
    except Exception as error:
        return Difference(step, None, f"the environment raised {describe(error)}")
    return None


class _Unreadable(BaseException):
    """Carries a fault of the corpus past the handler for the environment's."""


def _rows(column: Column) -> Iterator[Any]:
    try:
        for block in column.blocks():
            for row in block:
                if np.ma.is_masked(row):
                    yield None
                else:
                    yield row
    except Exception as error:
        raise _Unreadable(error) from error


def _as_given(action: Any, space: AnySpace) -> Any:
    """A stored action in the form that its space takes."""
    if action is None:
        return None
    if isinstance(space, spaces.Dict):
        if not isinstance(action, dict):
            action = {str(place): member for place, member in enumerate(action)}
        return {key: _as_given(action[str(key)], each) for key, each in space.items() if str(key) in action}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_as_given, action, space.spaces))
    if isinstance(space, spaces.OneOf) and isinstance(form_of(space), Alternatives):
        index, members = int(action[0]), action[1]
        if isinstance(members, tuple):
            members = {str(place): member for place, member in enumerate(members)}
        return index, _as_given(members[str(index)], space.spaces[index])
    if isinstance(action, np.ndarray):
        return np.array(action)
    if isinstance(action, str):
        return str(action)
    return action


def _departure(expected: Any, found: Any, tolerance: float, is_lossy: bool) -> str | None:
    expected, found = np.asarray(expected), np.asarray(found)
    if expected.shape != found.shape:
        return f"recorded shape {expected.shape}, replayed {found.shape}"
    if not {expected.dtype.kind, found.dtype.kind} <= set("biufc"):
        wrong = np.asarray(expected != found)
    elif is_lossy:
        error = np.abs(expected.astype(np.float32) - found).mean()
        if error > _LOSSY_GREY_LEVELS:
            return f"the pictures differ by {error:.1f} grey levels on average"
        return None
    elif "f" in (expected.dtype.kind, found.dtype.kind):
        wrong = ~np.asarray(np.isclose(expected, found, rtol=0, atol=tolerance, equal_nan=True))
    else:
        wrong = np.asarray(expected != found)
    if not wrong.any():
        return None
    place = tuple(np.argwhere(wrong)[0].tolist())
    reason = f"recorded {expected[place]!s:.80}, replayed {found[place]!s:.80}"
    if place:
        reason += f" at {list(place)} ({np.count_nonzero(wrong):,} of {wrong.size:,} values differ)"
    return reason
