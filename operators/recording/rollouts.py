"""What stands behind `Writer.add_steps`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium.vector import AutoresetMode

from ..capture.vector.assembler import Naming, VectorAssembler
from ..capture.vector.autoreset import parse_mode
from ..capture.vector.rollouts import RolloutTracker, rollout_arrays
from ..corpus.shards.layout import Layout
from ..corpus.writing.checks import Checks
from ..errors import EpisodeError, RecordingWarning, RollmillError, UsageError
from ..model.episode import check_instruction
from ..model.episode_table import EpisodeTable
from ..model.schema import Shapes, merge_shapes
from ..units import counted


class RolloutWriter:
    """Cuts consecutive rollouts into episodes, and gives those to `store`."""

    def __init__(
        self, layout: Layout, checks: Checks, shapes: Shapes, naming: Naming, store: Callable[[EpisodeTable], None]
    ) -> None:
        self._checks, self._shapes, self._store = checks, shapes, store
        self._assembler = VectorAssembler(None, layout, None, naming, _warn, _reject)
        self._tracker: RolloutTracker | None = None

    def add(self, columns: Any, autoreset_mode: AutoresetMode | str, instruction: str | None) -> None:
        mode, instruction = parse_mode(autoreset_mode), check_instruction(instruction)
        if mode is AutoresetMode.DISABLED:  # Once reset by hand, such rollouts look the same.
            mode = AutoresetMode.SAME_STEP
        arrays = rollout_arrays(columns)
        slots = next(iter(arrays.values())).shape[1]
        if self._tracker and (self._tracker.slots, self._tracker.mode) != (slots, mode):
            raise UsageError(
                f"These steps are of {slots} environments in mode {mode.value!r}, but they continue those of "
                f"{self._tracker.slots} in mode {self._tracker.mode.value!r}. Give each rollout a writer of its own."
            )
        self._checks.apply_to_steps(arrays)
        shaped = [name for name in arrays if name.partition("/")[0] in ("observation", "action")]
        self._shapes = merge_shapes(self._shapes, {name: list(np.shape(arrays[name])[2:]) for name in shaped})
        tracker = self._tracker or RolloutTracker(slots, mode)
        failure = None
        for block in tracker.blocks(arrays, instruction):
            self._tracker = tracker
            try:
                self._assembler.add(block)
                if self._assembler.is_due:
                    self.store_ended()
            except Exception as error:  # The rest must still be added, or later steps would join the wrong episodes.
                failure = failure or error
        if failure:
            raise failure

    def store_ended(self) -> None:
        for table in self._assembler.cut():
            self._store(table)

    def end(self) -> None:
        if self._tracker:
            tracker, self._tracker = self._tracker, None
            self._assembler.add(tracker.close(keep_unfinished=not self._checks.require_end))


def _warn(subject: str, message: str) -> None:
    warnings.warn(message, RecordingWarning, stacklevel=2)


def _reject(error: RollmillError, keys: pa.ChunkedArray) -> None:
    raise EpisodeError(f"{counted(len(keys), 'episode')} could not be added: {error}") from error
