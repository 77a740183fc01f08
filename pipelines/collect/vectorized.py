"""A vectorized run: pieces that are whole blocks, and the worker that plays them into shards."""

from __future__ import annotations

import contextlib
import heapq
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ...operators.capture.vector.assembler import VectorAssembler
from ...operators.capture.vector.block import slot_and_turn
from ...operators.corpus.index.schemas import EPISODES, FAILED, FILTERED, with_values
from ...operators.corpus.reading.where import index_columns
from ...operators.corpus.writing.batch import BatchWriter, describe_table
from ...operators.envs.gym_internals import single_spec
from ...operators.envs.playing.block_player import BlockFailed, BlockPlayer, PlayAgain
from ...operators.envs.playing.blocks import EpisodeBlocks
from ...operators.envs.policies.actions import ActionBounds
from ...operators.envs.policies.whole_batch import ReplyLost
from ...operators.envs.policy import PolicyError
from ...operators.envs.recipe import describe_environment
from ...operators.errors import EpisodeError, RollmillError, UserCodeError
from ...operators.model.columns import Array
from ...operators.model.episode_table import EpisodeTable
from ...operators.model.json_values import to_json
from ...operators.units import counted
from ..runtime import WornOut, should_stop
from .backlog import Backlog, CollectPiece
from .piece import Collector, CollectOutcome
from .receiver import KEPT_OF_FILTERED
from .recipe import CollectRecipe

_MOST_REPLIES_LOST = 4


class BlockBacklog(Backlog):
    """Hands out each block in one piece, as any part of a block costs about as much as all of it."""

    def __init__(self, recipes: Sequence[CollectRecipe], envs: Sequence[int]) -> None:
        self._blocks = [EpisodeBlocks.of(recipe.script) for recipe in recipes]
        super().__init__(self._blocks[0].width, envs)

    def __next__(self) -> CollectPiece:
        piece = super().__next__()
        end, limit = piece.numbers.stop, self._blocks[piece.task].around(piece.numbers[-1]).stop
        skipped = []
        while self._ranges and self._ranges[0][0] == piece.task and end <= self._ranges[0][1] < limit:
            task, start, stop, is_suspect = heapq.heappop(self._ranges)
            if start > end:
                skipped.append(range(end, start))
            end = min(stop, limit)
            self.size -= stop - start
            self.add(task, range(end, stop), is_suspect=is_suspect)
        return replace(piece, numbers=range(piece.numbers.start, end), skipped=tuple(skipped))

    def note(self, piece: CollectPiece, finished: Array, seconds: float) -> None:
        skipped = piece.numbers.start + np.flatnonzero(~_wanted(piece, piece.numbers))
        super().note(piece, np.concatenate([finished, skipped]), seconds)

    def split(self, piece: CollectPiece) -> None:
        blocks = list(_blocks_of(piece, self._blocks[piece.task]))
        if piece.is_suspect and len(blocks) == 1:
            raise UserCodeError(
                f"The block of {piece} keeps crashing its worker, or hanging past --step-timeout. What was finished is "
                "committed. Mend the simulator and run again; workers=0 plays it in this process."
            )
        starts = [piece.numbers.start, *(numbers.stop for numbers in piece.skipped)]
        stops = [*(numbers.start for numbers in piece.skipped), piece.numbers.stop]
        for start, stop in zip(starts, stops, strict=True):
            while start < stop:
                end = min(stop, self._blocks[piece.task].around(start).stop)
                self.add(piece.task, range(start, end), is_suspect=True)
                start = end


def _blocks_of(piece: CollectPiece, blocks: EpisodeBlocks) -> Iterator[range]:
    number = piece.numbers.start
    while number < piece.numbers.stop:
        block = blocks.around(number)
        yield block
        number = block.stop


def _wanted(piece: CollectPiece, numbers: range) -> Array:
    """Whether the piece asks for each of these episodes."""
    wanted = np.zeros(len(numbers), bool)
    for each, value in ((piece.numbers, True), *((skipped, False) for skipped in piece.skipped)):
        wanted[max(0, each.start - numbers.start) : max(0, each.stop - numbers.start)] = value
    return wanted


class VectorCollector(Collector):
    """Plays pieces on one batched simulator. They do not overlap, since a block fills all its slots."""

    _blocks: BlockPlayer | None = None

    def __call__(self, piece: CollectPiece | None) -> dict[CollectPiece, CollectOutcome]:
        if piece is None:
            return {}
        if self._is_worn_out():
            raise WornOut
        recipe, warn = self.recipes[piece.task], self._warnings.setdefault
        if self._blocks is None:
            policies = self._policies()
            self._blocks = BlockPlayer(policies, recipe.policy.factory is None, self._watchdog, warn)
        assert self._store is not None
        with BatchWriter(self._store, recipe.layout) as writer, self._watching():
            for task in piece.also_makes:
                self._blocks.prepare(self.recipes[task].script)
            env = self._blocks.prepare(recipe.script)
            if piece.task not in self._descriptions:
                description = describe_environment(env.spaces, single_spec(env.env), env.env.metadata)
                self._descriptions[piece.task] = description | {"versions": recipe.versions(env.env)}
            self._piece, self._recipe, self._writer, self._spaces = piece, recipe, writer, env.spaces
            self._bounds = None
            if recipe.policy.factory is not None:
                self._bounds = ActionBounds(env.spaces[1], warn)
            self._failures: dict[int, str] = {}
            self._trace: str | None = None
            started, error = time.monotonic(), self._play_blocks(self._blocks)
            with self._paused():
                batch = writer.finish()
        seconds = time.monotonic() - started
        self._measure_memory()
        description = self._descriptions[piece.task]
        outcome = CollectOutcome(batch, description, seconds, self._memory, self._warnings, self._failures, self._trace)
        return {piece: replace(outcome, error=error)}

    def _play_blocks(self, player: BlockPlayer) -> RollmillError | None:
        """Returns the error that is to end the run."""
        piece, blocks = self._piece, EpisodeBlocks.of(self._recipe.script)
        deadline = time.monotonic() + piece.seconds
        for block in _blocks_of(piece, blocks):
            wanted = _wanted(piece, block).reshape(-1, blocks.width)
            try:
                self._play_block(player, block, wanted, checks_seed=piece.checks_seed and piece.numbers.start in block)
            except BlockFailed as failure:
                error = self._fail(block.start + np.flatnonzero(wanted), failure)
                if error:
                    return error
            except PolicyError as error:
                return error
            if should_stop() or time.monotonic() > deadline:
                break
        return None

    def _play_block(self, player: BlockPlayer, block: range, wanted: Array, *, checks_seed: bool) -> None:
        """Each episode leaves `wanted` as it is stored, so another attempt stores only the rest."""
        replies_lost = 0
        while wanted.any() and not should_stop():
            try:
                self._attempt(player, block, wanted, checks_seed)
            except PlayAgain:
                continue
            except ReplyLost as lost:
                reply, replies_lost = lost.reply, replies_lost + 1
                if reply.is_final or replies_lost >= _MOST_REPLIES_LOST:
                    raise reply.as_error(f"episodes {block[0]} to {block[-1]}", _MOST_REPLIES_LOST) from None
                message = f"A replica of the policy {reply.trouble}. Its episodes were played again."
                self._warnings.setdefault("replica", message)

    def _attempt(self, player: BlockPlayer, block: range, wanted: Array, checks_seed: bool) -> None:
        def naming(episodes: Array) -> tuple[pa.Array, Array]:
            slots, turns = slot_and_turn(episodes)
            numbers = block.start + turns * wanted.shape[1] + slots
            return pa.array(numbers).cast(pa.string()), numbers

        def reject(error: RollmillError, keys: pa.ChunkedArray) -> None:
            raise EpisodeError(f"Episode {keys[0].as_py()} of {recipe.name!r}: {error}") from error

        def store() -> None:
            for table in assembler.cut():
                self._store_table(table)
                wanted.flat[table.labels["position"].to_numpy() - block.start] = False

        recipe, fps = self._recipe, self._descriptions[self._piece.task].get("fps")
        assembler = VectorAssembler(self._spaces, recipe.layout, fps, naming, self._warnings.setdefault, reject)
        try:
            for steps in player.play(recipe.script, block.start, wanted, checks_seed=checks_seed):
                with self._paused():
                    assembler.add(steps)
                    if assembler.is_due:
                        store()
                if should_stop():
                    return  # Whole blocks are quicker to resume than scattered episodes.
        except BlockFailed:
            with self._paused():
                store()  # So that which episodes fail does not depend on when the last were stored.
            raise
        with self._paused():
            store()

    def _store_table(self, table: EpisodeTable) -> None:
        metadata = None
        if self._recipe.script.metadata:
            metadata = to_json(self._recipe.script.metadata)
        table = replace(table, labels=with_values(table.labels, metadata=metadata))
        if self._bounds:
            self._bounds.check_table(table)
        if self._where is None:
            self._writer.add_table(table)
            return
        rows = describe_table(table)
        meets = np.asarray(self._where.test(index_columns(rows, self._recipe.name)), bool)
        others = set(EPISODES.schema.names) - {"key", "position", *KEPT_OF_FILTERED}
        changes = dict.fromkeys(others) | {"state": FILTERED, "reason": "--where"}
        self._writer.set_rows_aside(with_values(rows.filter(~meets), **changes))
        if meets.any():
            self._writer.add_table(table.take(np.flatnonzero(meets)))

    def _fail(self, numbers: Array, failure: BlockFailed) -> RollmillError | None:
        """The slots of a simulator fail together. Beyond the budget, the run ends with none of them marked."""
        self._trace = self._trace or "".join(traceback.format_exception(failure.__cause__))
        if len(self._failures) + len(numbers) > self._piece.failures_allowed:
            error = UserCodeError(
                f"{counted(len(numbers), 'episode')} of {self._recipe.name!r}, from number {numbers[0]} on, failed "
                f"together. {failure}.\nWhat was finished is committed. Mend it and run again (--debug shows the "
                "traceback), or allow failed episodes with --max-failures N."
            )
            error.add_note(self._trace)
            return error
        for number in numbers.tolist():
            self._failures[number] = str(failure)
            known = self._recipe.script.failure(number) | {"seed": None}
            self._writer.set_aside(str(number), number, FAILED, str(failure), **known)
        return None

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._watchdog.is_paused = True
        try:
            yield
        finally:
            self._watchdog.beats += 1
            self._watchdog.is_paused = False

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()
