"""From the blocks of takes to episodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..corpus.shards.description import TABLE
from ..corpus.shards.layout import Layout
from ..model.columns import Column, ColumnLike, as_column
from ..model.episode import EpisodeData
from ..model.spaces import AnySpace
from .column_buffer import ColumnBuffer
from .episode_buffer import BLOCK_BYTES, NO_OBSERVATION, Block, EpisodeBuffer
from .rules import ColumnRules
from .rules import Warn as Warn
from .spill import Spill, SpillEncoder
from .stacking import float_if_int, form_of, split, stack

EncodingTask: TypeAlias = tuple[SpillEncoder, Sequence[Any]]

_SMALL_STEP_BYTES = 4096


def encode_in_turn(jobs: Sequence[EncodingTask]) -> None:
    for stream, rows in jobs:
        stream.add(rows)


class Assembler:
    """Builds episodes from blocks of steps. Several takes may interleave, and `encode` may work in parallel."""

    def __init__(
        self,
        spaces: tuple[AnySpace, AnySpace],
        layout: Layout,
        fps: float | None,
        warn: Warn,
        encode: Callable[[Sequence[EncodingTask]], None] = encode_in_turn,
        block_bytes: int = BLOCK_BYTES,
    ) -> None:
        self._observation, self._action = map(form_of, spaces)
        self._rules = ColumnRules(spaces, fps, warn)
        self._layout, self._refuse, self._encode = layout, self._rules.refuse, encode
        self._in_memory = block_bytes
        self._open: dict[EpisodeBuffer, tuple[Spill, dict[str, ColumnBuffer]]] = {}
        self._extras: set[str] = set()

    def add(self, block: Block) -> EpisodeData | None:
        """The episode, once its last block is in. After an error, `drop` the take."""
        take, start, steps, size, is_last = block
        leaves = self._leaves(block)
        if is_last and not start and size <= _SMALL_STEP_BYTES * (len(steps) + 1):
            columns = self._stacked(leaves)
        else:
            buffers = self._extend(block, leaves)
            if not is_last:
                return None
            del self._open[take]
            columns = self._finished(take, buffers)
        for name in self._rules.bad_names(tuple(columns)):
            del columns[name]
        instruction = take.instruction
        if instruction is None and "observation/mission" in columns:
            mission = take.first[0].get("mission")
            if isinstance(mission, str):
                instruction = mission
        return EpisodeData(
            take.key, columns, start + len(steps), take.seed, instruction, take.metadata, take.success, take.complete
        )

    def drop(self, take: EpisodeBuffer) -> None:
        self._open.pop(take, None)

    def _leaves(self, block: Block) -> dict[str, Sequence[Any]]:
        if not block.steps:
            return {}
        actions, rewards, terminated, truncated, extras, observations, infos = zip(*block.steps, strict=True)
        if observations[-1] is NO_OBSERVATION:
            observations = observations[:-1]
        if not block.start:
            observation, info = block.take.first
            observations, infos = (observation, *observations), (info, *infos)
        leaves: dict[str, Sequence[Any]] = {}
        if observations:
            split("observation", observations, self._observation, leaves, self._refuse)
        split("action", actions, self._action, leaves, self._refuse)
        if type(rewards[0]) is not float:
            rewards = tuple(map(float_if_int, rewards))
        split("reward", rewards, None, leaves, self._refuse)
        if type(terminated[0]) is type(terminated[-1]) is bool:
            leaves["terminated"], leaves["truncated"] = terminated, truncated
        else:
            split("terminated", terminated, None, leaves, self._refuse)
            split("truncated", truncated, None, leaves, self._refuse)
        if any(infos):
            split("info", infos, {}, leaves, self._refuse)
        if any(extras):
            known = len(leaves)
            split("info/policy", extras, {}, leaves, self._refuse)
            self._extras.update(list(leaves)[known:])
        return leaves

    def _stacked(self, leaves: dict[str, Sequence[Any]]) -> dict[str, ColumnLike]:
        columns: dict[str, ColumnLike] = {}
        for name, rows in leaves.items():
            values = stack(name, rows, self._refuse)
            if isinstance(values, list):
                columns[name] = self._checked(name, as_column(values))
            elif values is not None:
                columns[name] = values
        return columns

    def _extend(self, block: Block, leaves: dict[str, Sequence[Any]]) -> dict[str, ColumnBuffer]:
        if block.take not in self._open:
            self._open[block.take] = Spill(self._in_memory // 4), {}
        spill, buffers = self._open[block.take]
        jobs: list[EncodingTask] = []
        for name, rows in leaves.items():
            if name not in buffers:
                buffers[name] = ColumnBuffer(
                    name, spill, self._stream(name, rows[0]), self._refuse, self._in_memory // 32
                )
            buffer = buffers[name]
            start = block.start
            if start > 0 and self._follows_step(name):
                start += 1
            if buffer.stream and buffer.streams(start, rows):
                jobs.append((buffer.stream, rows))
            else:
                buffer.add(start, rows)
        self._encode(jobs)
        self._warn_if_costly([stream for stream, _ in jobs])
        return buffers

    def _follows_step(self, name: str) -> bool:
        """Whether a column has a row from the reset, and then one after each step."""
        return name.startswith(("observation", "info")) and name not in self._extras

    def _stream(self, name: str, row: object) -> SpillEncoder | None:
        if type(row) is not np.ndarray or row.dtype.kind not in "biufc":
            return None
        storage = self._layout.storage_for(name, as_column(row[np.newaxis]))
        self._rules.warn_if_no_codec_fits(name, storage, self._layout)
        if storage.kind == TABLE:
            return None
        return SpillEncoder(storage, self._rules.fps, self._in_memory)

    def _finished(self, take: EpisodeBuffer, buffers: dict[str, ColumnBuffer]) -> dict[str, ColumnLike]:
        columns: dict[str, ColumnLike] = {}
        for name, buffer in buffers.items():
            is_withheld = take.latest[0] is NO_OBSERVATION and name.startswith("observation")
            rows = take.num_steps
            if self._follows_step(name) and not is_withheld:
                rows += 1
            column = buffer.finish(rows)
            if column is not None:
                columns[name] = self._checked(name, column)
        return columns

    def _checked(self, name: str, column: Column) -> Column:
        self._rules.check_shape(name, column.type)
        return column

    def _warn_if_costly(self, streams: list[SpillEncoder]) -> None:
        pictures = [s for s in streams if s.type.is_picture and s.type.dtype == "uint8" and s.codec.is_compressor]
        self._rules.warn_if_costly(sum([stream.size / stream.rows for stream in pictures]))
