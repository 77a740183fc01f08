"""Running a user's function over episodes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..operators.corpus.reading.episode import Episode
from ..operators.corpus.reading.selection import Selection
from ..operators.errors import RollmillError, UsageError, UserCodeError, describe
from .runtime import RunOptions, Runtime, should_stop

T = TypeVar("T")

_SECONDS_PER_EPISODE = 0.05  # A guess: only the user knows what the function costs.
_PIECES_PER_WORKER = 8
_LARGEST_PIECE = 1024  # Episodes.


def map_episodes(selection: Selection, function: Callable[[Episode], T], options: RunOptions) -> list[T]:
    """The function's result for each episode, in order."""
    if not callable(function):
        raise UsageError(f"Expected a function of one episode, found {function!r:.80}.")
    total = len(selection)
    results: list[Any] = [None] * total

    def receive(piece: slice, found: list[T]) -> int:
        results[piece.start : piece.start + len(found)] = found
        return len(found)

    with Runtime("map", options) as runtime:
        seconds = total * _SECONDS_PER_EPISODE
        runtime.require(reads=[selection.index.store.root], user_code=True)
        size = min(max(1, total // (_PIECES_PER_WORKER * runtime.expected_workers(seconds))), _LARGEST_PIECE)
        if runtime.uses_ray(seconds):
            selection = selection.unloaded()
        work = partial(_apply, selection, function)
        pieces = (slice(start, start + size) for start in range(0, total, size))
        runtime.run(work, pieces, receive, total=total, seconds=seconds)
        runtime.finish({})
    return results


def _apply(selection: Selection, function: Callable[[Episode], T], piece: slice) -> list[T]:
    results = []
    for episode in selection.take(piece):
        if should_stop():
            break
        try:
            results.append(function(episode))
        except RollmillError:
            raise
        except Exception as error:
            raise UserCodeError(f"The function raised on episode {episode.id!r}: {describe(error)}") from error
    return results
