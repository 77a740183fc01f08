"""The functions that `annotate` knows by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from ...operators.annotating import duplicates
from ...operators.annotating.step_values import idle_flags, return_to_go
from ...operators.corpus.reading.selection import Selection
from ...operators.errors import UsageError
from ...operators.options import listed
from ...operators.transforms.idle import IdleRule
from ..options.annotating import AnnotateOptions
from ..runtime import Runtime

SECONDS_PER_EPISODE = 0.001
_SKETCHES_PER_PIECE = 2048


class BuiltIn:
    """A function with its arguments, which a subclass takes as keywords and checks."""

    reads: Sequence[str] = ()  # Unless the user names others.
    redoes_stale = False  # Whether an episode is done again once its steps have changed.
    _function: Callable[..., Any]

    def function(self, runtime: Runtime, selection: Selection) -> Callable[..., Any]:
        """What to call on each episode. `selection` also has those that are done."""
        return self._function


class ReturnToGo(BuiltIn):
    redoes_stale = True

    def __init__(self, gamma: float = 1.0, reward: str = "reward", output: str = "return_to_go") -> None:
        if not (isinstance(gamma, Real) and 0 <= gamma <= 1):
            raise UsageError(f"Expected gamma from 0 to 1, found {gamma!r:.80}.")
        self.reads = [reward]
        self._function = partial(return_to_go, gamma=gamma, reward=reward, column=output)


class IdleFlags(BuiltIn):
    def __init__(
        self,
        rule: str = "still",
        column: str | None = None,
        threshold: float | None = None,
        min_steps: int | None = None,
        throughout: bool = True,
        margin: int = 0,
        output: str = "idle",
    ) -> None:
        parsed = IdleRule.parse(
            rule, column=column, threshold=threshold, min_steps=min_steps, throughout=throughout, margin=margin
        )
        self.reads = [column or "action"]
        self._function = partial(idle_flags, rule=parsed, column=output)


class NearDuplicates(BuiltIn):
    def __init__(self, tolerance: float = 0.05) -> None:
        if not (isinstance(tolerance, Real) and tolerance > 0):
            raise UsageError(f"Expected a tolerance above 0, such as 0.05; found {tolerance!r:.80}.")
        self._tolerance: float = tolerance

    def function(self, runtime: Runtime, selection: Selection) -> Callable[..., Any]:
        """The original is the episode that came first, so that a later run never has to revise a verdict."""
        described = selection.table()
        order = np.argsort(described["added_at"].cast(pa.int64()).to_numpy(), kind="stable")
        by_age, ids = selection.take(order), described["id"].take(order)
        starts = range(0, len(by_age), _SKETCHES_PER_PIECE)
        pieces = [by_age.take(slice(start, start + _SKETCHES_PER_PIECE)) for start in starts]
        work = partial(_sketch_all, self.reads or duplicates.DEFAULT_COLUMNS)
        sketches = runtime.map(work, pieces, len(by_age) * SECONDS_PER_EPISODE, "blocks")
        found = duplicates.find_originals((each for piece in sketches for each in piece), self._tolerance)
        originals = {ids[copy].as_py(): ids[original].as_py() for copy, original in found.items()}
        return partial(duplicates.mark_duplicate, originals=originals)


def _sketch_all(patterns: Sequence[str], piece: Selection) -> list[duplicates.EpisodeSketch | None]:
    return [duplicates.sketch(episode, patterns) for episode in piece]


_BY_NAME: Mapping[str, type[BuiltIn]] = {
    "return_to_go": ReturnToGo,
    "idle": IdleFlags,
    "near_duplicates": NearDuplicates,
}


def built_in_of(options: AnnotateOptions) -> BuiltIn | None:
    """None if the function is the user's own."""
    name = options.function
    if not isinstance(name, str) or ":" in name:
        return None
    kind = _BY_NAME.get(name.replace("-", "_"))
    if kind is None:
        raise UsageError(f"Expected module:function, module:Class or one of {', '.join(_BY_NAME)}; found {name!r:.80}.")
    if options.block_steps is not None:
        raise UsageError(f"{name} needs whole episodes. Leave out --block-steps.")
    keywords, known = options.function_kwargs or {}, inspect.signature(kind).parameters
    unknown = [key for key in keywords if key not in known]
    if unknown:
        raise UsageError(f"{name} has no argument {unknown[0]!r}. It takes {', '.join(known)}.")
    built_in = kind(**keywords)
    built_in.reads = listed(options.reads) or built_in.reads
    return built_in
