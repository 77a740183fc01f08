"""Whether actions fit their space, and cutting a chunk into the actions to play."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ...capture.assembler import Warn
from ...capture.vector_rows import on_host, row_of
from ...model.columns import ColumnLike
from ...model.episode_table import EpisodeTable
from ...model.spaces import AnySpace
from ..policy import PolicyError

_ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def check_action(action: Any, space: AnySpace, warn: Warn) -> None:
    """Refuse an action of the wrong form. As many numbers in another shape often work, and get a warning."""
    for name, found, expected in _shapes(action, space, "action"):
        if found == expected:
            continue
        mismatch = f"The policy gave {name!r} the shape {found}, but the action space has {expected}."
        if np.prod(found) == np.prod(expected):
            warn(f"shape of {name}", f"{mismatch} It is played and stored as it was given.")
        elif found[1:] == expected:
            raise PolicyError(f"{mismatch} If that is a chunk of actions, say how many to play with --execute-steps.")
        else:
            raise PolicyError(f"{mismatch} Mend the policy, or convert its actions in a wrapper.")


def unroll(chunk: Any, space: AnySpace, steps: int) -> Iterable[Any]:
    """The first `steps` actions of a chunk: arrays of horizon x action, inside dicts and tuples too, or a list."""
    if isinstance(chunk, list) and not isinstance(space, _ARRAY_SPACES):
        _check_horizon(len(chunk), steps)
        actions = [on_host(action) for action in chunk[:steps]]
        for action in actions:
            check_action(action, space, lambda *_: None)
        return actions
    for name, found, expected in _shapes(chunk, space, "action"):
        if not found or found[1:] != expected:
            raise PolicyError(
                f"The policy gave {name!r} the shape {found} for one observation. With --execute-steps, expected a "
                f"chunk of ({', '.join(['horizon', *map(str, expected)])}). Return chunks, or leave that option out."
            )
        _check_horizon(found[0], steps)
    if type(chunk) is np.ndarray:  # One array travels from a replica at a fraction of the cost of its rows.
        return chunk[:steps]
    return [row_of(chunk, step, space) for step in range(steps)]


def _check_horizon(horizon: int, steps: int) -> None:
    if horizon < steps:
        raise PolicyError(f"The policy gave a chunk of {horizon} actions, but --execute-steps is {steps}. Lower it.")


def _shapes(action: Any, space: AnySpace, name: str) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """Each array's name, its shape and that of its space. A dict may command only some of its space's members."""
    if isinstance(space, spaces.Dict):
        if not isinstance(action, Mapping) or (action and not action.keys() & space.keys()):
            raise _misfit(name, action, f"a dict with the keys {list(space.keys())}")
        for key, member in space.items():
            if action.get(key) is not None:
                yield from _shapes(action[key], member, f"{name}/{key}")
    elif isinstance(space, spaces.Tuple):
        if not isinstance(action, tuple | list | np.ndarray) or len(action) != len(space):
            raise _misfit(name, action, f"a tuple of {len(space)}")
        for place, member in enumerate(space):
            yield from _shapes(action[place], member, f"{name}/{place}")
    elif isinstance(space, _ARRAY_SPACES):
        try:
            array = np.asarray(on_host(action))
        except ValueError:
            raise _misfit(name, action, f"an array of the shape {space.shape}") from None
        if array.dtype.kind in "OSU":
            raise _misfit(name, action, f"numbers in the shape {space.shape}")
        yield name, array.shape, space.shape or ()


def _misfit(name: str, action: object, expected: str) -> PolicyError:
    return PolicyError(f"The policy gave {action!r:.120} as {name!r}, but the action space takes {expected}. Mend it.")


def outside_space(action: Any, space: AnySpace, name: str = "action") -> str | None:
    """Which part of an action its space does not hold, to explain an environment's error. Any width of type will do."""
    if isinstance(space, spaces.Dict) and isinstance(action, Mapping):
        parts = (outside_space(action[key], space[key], f"{name}/{key}") for key in space if key in action)
        return next(filter(None, parts), None)
    for _, (low, high) in _bounds(space, name):
        with contextlib.suppress(TypeError, ValueError):
            values = np.asarray(action)
            is_whole = isinstance(space, spaces.Box) or np.all(values % 1 == 0)
            if not (is_whole and np.all((values >= low) & (values <= high))):
                return f"{name!r} = {values.tolist()!s:.80}, which lies outside {space!s:.80}"
    return None


class ActionBounds:
    """Notices stored actions outside their space. Many environments clip them, so they cost only a warning."""

    def __init__(self, space: AnySpace, warn: Warn) -> None:
        self._bounds, self._warn = dict(_bounds(space, "action")), warn

    def check_table(self, table: EpisodeTable) -> None:
        for name in list(self._bounds):
            row = self._first_outside(name, table.arrays.get(name))
            if row is not None:
                episode = table.episode(int(table.starts[name].searchsorted(row, "right")) - 1)
                self.check(episode.columns, episode.key)

    def _first_outside(self, name: str, values: object) -> int | None:
        low, high = self._bounds[name]
        if type(values) is not np.ndarray or values.shape[1:] != np.shape(low) or values.dtype.kind not in "iuf":
            return None
        fits = (values >= low) & (values <= high)
        if fits.all():
            return None
        return int(np.argwhere(~fits)[0, 0])

    def check(self, columns: Mapping[str, ColumnLike], key: str) -> None:
        for name in list(self._bounds):
            values: Any = columns.get(name)
            step = self._first_outside(name, values)
            if step is not None:
                del self._bounds[name]
                self._warn(
                    f"bounds of {name}",
                    f"Some actions lie outside the action space, such as {name!r} = {values[step].tolist()!s:.80} at "
                    f"step {step} of episode {key}. They are played and stored as the policy gave them.",
                )


def _bounds(space: AnySpace, name: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    if isinstance(space, spaces.Dict):
        for key, member in space.items():
            yield from _bounds(member, f"{name}/{key}")
    elif isinstance(space, spaces.Box):
        yield name, (space.low, space.high)
    elif isinstance(space, spaces.Discrete):
        yield name, (space.start, space.start + space.n - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        yield name, (space.start, space.start + space.nvec - 1)
