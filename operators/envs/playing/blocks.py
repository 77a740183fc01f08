"""How the episodes of a vectorized run are numbered."""

from __future__ import annotations

from dataclasses import dataclass

from .script import TaskScript

# Each slot's episodes in the first blocks. Few at first, so that a short run is shared out and soon commits. Then more,
# as a slot that has played its share idles until the slowest has.
_FIRST_TURNS, _TURNS = (1, 1, 1, 1, 2, 2, 4, 4), 8


@dataclass(frozen=True)
class EpisodeBlocks:
    """Cuts episode numbers into blocks, each of which is played from one seeded reset of the whole simulator.

    Number `start + turn * width + slot` of a block is that slot's episode number `turn`. The cuts are part of what
    makes a run's episodes, so they must never change.
    """

    width: int
    has_one_turn: bool

    @classmethod
    def of(cls, script: TaskScript) -> EpisodeBlocks:
        """Only a reset of ours can pass a task's options, or begin a limit of steps."""
        assert script.env.num_envs is not None
        return cls(script.env.num_envs, bool(script.task.options or script.env.max_steps))

    def around(self, number: int) -> range:
        """The block that holds an episode."""
        if self.has_one_turn:
            return self._numbers(number // self.width, 1)
        turn, first = number // self.width, 0
        for turns in _FIRST_TURNS:
            if turn < first + turns:
                return self._numbers(first, turns)
            first += turns
        return self._numbers(turn - (turn - first) % _TURNS, _TURNS)

    def _numbers(self, first_turn: int, turns: int) -> range:
        return range(first_turn * self.width, (first_turn + turns) * self.width)
