"""Which episode and row each slot of a vector environment is at. This runs in the caller's loop."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from ...model.columns import Array
from ...model.json_values import to_json
from ..rules import Warn
from .autoreset import AutoresetJudge, equal_rows
from .batches import InfoPart
from .block import INSTRUCTION, METADATA, NO_ROW, SEED, BatchEntry, Endings, Leaves, VectorBlock, first_episodes

Slots: TypeAlias = Array | slice  # The slot of each row of a batch.
EVERY_SLOT = slice(None)
_BYTES_PER_ROW = 32  # Of the ids and rows beside the values.


@dataclass(slots=True)
class SeenBatch:
    """Copies of what a reset or a step showed."""

    slots: Slots
    observations: Leaves
    infos: list[InfoPart]
    frames: Leaves  # Rendered after the call.
    time: Leaves
    bytes: int = 0


@dataclass(slots=True)
class StepBatch:
    """Copies of what a step took and gave."""

    seen: SeenBatch
    per_step: Leaves  # The reward and the flags; and the action, unless it was sent before.
    done: Array
    final_observations: Leaves | None = None  # Of the rows that are done.
    final_infos: list[InfoPart] | None = None


def cut_short(metadata: Array, cause: str) -> Array:
    """The JSON of each episode's metadata, with what cut it short."""
    texts = metadata.tolist()
    changed = {text: to_json(json.loads(text or "{}") | {"cut_short_by": cause}) for text in set(texts)}
    return np.array(list(map(changed.get, texts)), object)


class SlotTracker:
    """Gives each value of a batch its episode and row, so that all autoreset modes make the same episodes."""

    def __init__(self, slots: int, judge: AutoresetJudge, hand_on: Callable[[VectorBlock], object], warn: Warn) -> None:
        self.judge = judge
        self.episodes = first_episodes(slots) - 1  # Each slot's present episode, or its last.
        self.rows = np.full(slots, NO_ROW)  # Of the latest observation, while an episode is open.
        self._instruction: str | None = None
        self._labels = np.full((slots, 3), None, object)
        self._will_begin = np.zeros(slots, bool)  # Whether the slot's next observation is an episode's first.
        self._hand_on, self._warn = hand_on, warn
        self._block = VectorBlock()
        self._undecided: StepBatch | None = None  # A step that ended episodes while the mode was unknown.
        self._latest: SeenBatch | None = None
        self._were_done = np.zeros(slots, bool)

    @property
    def is_undecided(self) -> bool:
        return self._undecided is not None

    def instruct(self, instruction: str | None) -> None:
        """Set the text of every episode that has not yet made a step."""
        self._instruction = instruction
        is_fresh = self.rows <= 0
        if self._undecided:
            is_fresh = self.rows < 0
        self._labels[is_fresh, INSTRUCTION] = instruction

    def reset(self, is_reset: Array, seen: SeenBatch | None, seeds: Array | None, metadata: str | None) -> None:
        """The slots of `is_reset` were reset. Those that `seen` lacks show their first observation later."""
        self._decide_without_step(is_reset)
        self._cut(is_reset, "reset")
        self._were_done[is_reset] = False
        self._will_begin[is_reset] = True
        self._labels[is_reset, METADATA] = metadata
        self._labels[is_reset, SEED] = None
        if seeds is not None:
            self._labels[is_reset, SEED] = seeds[is_reset]
        if seen:
            begins = is_reset[seen.slots]
            self._begin(self._slots_at(seen.slots, begins))
            self._add_seen(seen, self.episodes[seen.slots].copy(), np.where(begins, 0, NO_ROW))
            self._latest = seen
            if self.judge.is_watching and is_reset.all():
                self.judge.see_reset(seen.observations)
        self._flush()

    def carry_on_through(self, seen: SeenBatch) -> Array:
        """The slots in mid-episode that a reset seems to have left alone."""
        if self._latest is None or seen.slots is not EVERY_SLOT:
            return np.zeros(len(self.rows), bool)
        return equal_rows(self._latest.observations, seen.observations, len(self.rows)) & (self.rows > 0)

    def expect_reset(self, slots: Array) -> None:
        """The next step of these slots is a reset, whatever they are at."""
        self._cut(slots, "reset")
        self._will_begin[slots] = True
        self._flush()

    def send(self, slots: Slots, actions: Leaves, size: int) -> None:
        """Actions whose outcomes come later."""
        self._block.entries.append(BatchEntry(self.episodes[slots].copy(), self.rows[slots].copy(), actions, False))
        self._block.bytes += size
        self._flush()

    def step(self, step: StepBatch) -> None:
        if self.judge.is_watching and step.seen.slots is EVERY_SLOT:
            self._watch(step)
        if step.final_observations is not None or step.final_infos is not None:
            self.judge.see_final_observation()
        if self.judge.mode is None and step.done.any():
            self._undecided = step
        else:
            self._add_step(step)
        self._latest = step.seen
        self._flush()

    def close(self, *, complete: bool = False) -> None:
        """End the episodes in play: cut short, unless the caller has truncated them."""
        everything = np.ones(len(self.rows), bool)
        self._decide_without_step(everything)
        if complete:
            slots = np.flatnonzero(self.rows >= 0)
            self._end(slots, self._labels[slots], complete=True)
        self._cut(everything, "close")
        self._flush()

    def _watch(self, step: StepBatch) -> None:
        ended, self._were_done = self._were_done, step.done
        rewards = np.asarray(step.per_step.get("reward", np.zeros(len(ended))))
        self.judge.see_rewards(rewards[~ended])
        if ended.any() and self._latest:
            self.judge.see_step_after_end(ended, self._latest.observations, step.seen.observations, rewards, step.done)
        undecided, self._undecided = self._undecided, None
        if undecided:
            self._add_step(undecided)

    def _decide_without_step(self, is_reset: Array) -> None:
        undecided, self._undecided = self._undecided, None
        if undecided:
            self.judge.see_reset_by_hand(undecided.done, undecided.seen.observations, is_reset)
            self._add_step(undecided)

    def _add_step(self, step: StepBatch) -> None:
        slots, mode = step.seen.slots, self.judge.mode
        before = self.rows[slots].copy()
        is_open, done = before >= 0, step.done
        closed = len(before) - np.count_nonzero(is_open)
        if closed:
            self.rows[slots] = before + is_open
            beginning = self._slots_at(slots, self._will_begin[slots])
            self._begin(beginning)
            if len(beginning) < closed:
                self._warn("unrecorded", "Steps outside an episode are not recorded. Call `reset` first.")
            rows, done = self.rows[slots].copy(), done & is_open
        else:
            rows = self.rows[slots] = before + 1
        episodes = self.episodes[slots].copy()
        self._block.entries.append(BatchEntry(episodes, before, step.per_step, False))
        ended = self._slots_at(slots, done)
        if len(ended):
            self._end(ended, self._labels[ended], complete=True)
            self._will_begin[ended] = mode is not AutoresetMode.DISABLED
        if len(ended) and mode is AutoresetMode.SAME_STEP:
            self._begin(ended)
            self._add_both_episodes(step, done, episodes, rows)
        else:
            self._add_seen(step.seen, episodes, rows)

    def _add_both_episodes(self, step: StepBatch, done: Array, episodes: Array, rows: Array) -> None:
        """Share out a step that ended the `episodes` that are done, and showed the start of their successors."""
        seen, entries = step.seen, self._block.entries
        next_episodes, next_rows = self.episodes[seen.slots].copy(), self.rows[seen.slots].copy()
        last_rows = np.where(done, rows, NO_ROW)
        self._block.bytes += seen.bytes
        entries.append(BatchEntry(next_episodes, next_rows, seen.observations, True))
        if step.final_observations is None:
            self._warn(
                "final",
                "This environment resets in the step that ends an episode without giving `final_obs`, so its episodes "
                "lack their last observation. If it resets in another way, give autoreset_mode.",
            )
        else:
            entries.append(BatchEntry(episodes[step.done], last_rows[step.done], step.final_observations, True))
        self._add_infos([InfoPart(None, seen.frames | seen.time)], next_episodes, next_rows)
        self._add_infos([InfoPart(None, seen.time)], episodes, last_rows)
        if step.final_infos is None:
            self._add_infos(seen.infos, episodes, rows)
        else:
            self._add_infos(step.final_infos, episodes, last_rows)
            self._add_infos(seen.infos, next_episodes, next_rows)

    def _add_seen(self, seen: SeenBatch, episodes: Array, rows: Array) -> None:
        self._block.bytes += seen.bytes
        self._block.entries.append(BatchEntry(episodes, rows, seen.observations, True))
        if seen.infos or seen.frames or seen.time:
            self._add_infos([*seen.infos, InfoPart(None, seen.frames | seen.time)], episodes, rows)

    def _add_infos(self, parts: list[InfoPart], episodes: Array, rows: Array) -> None:
        for mask, leaves in parts:
            if mask is not None:
                self._block.entries.append(BatchEntry(episodes, np.where(mask, rows, NO_ROW), leaves, True))
            elif leaves:
                self._block.entries.append(BatchEntry(episodes, rows, leaves, True))

    def _slots_at(self, slots: Slots, mask: Array) -> Array:
        if isinstance(slots, slice):
            return mask.nonzero()[0]
        chosen: Array = slots[mask]
        return chosen

    def _begin(self, slots: Array) -> None:
        self.episodes[slots] += 1
        self.rows[slots] = 0
        self._will_begin[slots] = False

    def _cut(self, is_cut: Array, cause: str) -> None:
        slots = np.flatnonzero(is_cut & (self.rows >= 0))
        if len(slots):
            labels = self._labels[slots]
            labels[:, METADATA] = cut_short(labels[:, METADATA], cause)
            self._end(slots, labels, complete=False)

    def _end(self, slots: Array, labels: Array, *, complete: bool) -> None:
        self._block.endings.append(
            Endings(self.episodes[slots], self.rows[slots], np.full(len(slots), complete), labels)
        )
        self.rows[slots] = NO_ROW
        self._labels[slots] = None, self._instruction, None

    def _flush(self) -> None:
        block, self._block = self._block, VectorBlock()
        if block.entries or block.endings:
            block.bytes += _BYTES_PER_ROW * len(self.rows)
            self._hand_on(block)
