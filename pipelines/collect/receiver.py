"""Taking one piece's episodes off the player, and into shards."""

from __future__ import annotations

import time
import traceback
from collections import deque
from collections.abc import Callable

from ...operators.capture.assembler import Assembler
from ...operators.capture.episode_buffer import Block, EpisodeBuffer
from ...operators.corpus.index.schemas import EPISODES, FAILED, FILTERED
from ...operators.corpus.reading.where import Where, index_columns
from ...operators.corpus.writing.batch import Batch, BatchWriter, describe_episode
from ...operators.envs.policies.actions import ActionBounds
from ...operators.envs.policies.client import PolicyClient
from ...operators.envs.watchdog import Watchdog
from ...operators.errors import EpisodeError
from ...operators.model.episode import EpisodeData
from .backlog import CollectPiece
from .recipe import CollectRecipe

# A condition costs a millisecond whether it tests one episode or hundreds.
_EPISODES_PER_TEST, _BYTES_PER_TEST = 500, 16 * 2**20
KEPT_OF_FILTERED = ("num_steps", "seed", "instruction", "total_reward", "success", "complete", "metadata")


class Aborted(BaseException):
    """Carries a failure of our own, such as a full disk, past the handlers for the user's code."""


class PieceReceiver:
    """Hands one piece's numbers to the player, and stores the episodes."""

    def __init__(
        self,
        piece: CollectPiece,
        recipe: CollectRecipe,
        policy: PolicyClient,
        writer: BatchWriter,
        *,
        assembler: Assembler,
        bounds: ActionBounds | None,
        where: Where | None,
        width: int,
        watchdog: Watchdog,
        should_abandon: Callable[[], bool],
    ) -> None:
        self.piece, self.script, self.policy, self.writer = piece, recipe.script, policy, writer
        self.checks_seed = piece.checks_seed
        self.failures: dict[int, str] = {}
        self.trace: str | None = None
        self.seconds = 0.0  # Its share of the worker's time: each episode holds one slot of `width`.
        self._name, self._assembler, self._bounds = recipe.name, assembler, bounds
        self._where, self._width, self._watchdog = where, width, watchdog
        self._should_abandon = should_abandon
        self._numbers = iter(piece.numbers)
        self._empty_slots = width
        self._deadline = 0.0
        self._begun_at: dict[int, float] = {}
        self._held: deque[EpisodeData] = deque()
        self._held_bytes = 0

    def next_number(self) -> int | None:
        now = time.monotonic()
        if self._empty_slots:  # However slow the resets, a batch is filled once.
            self._empty_slots -= 1
            self._deadline = now + self.piece.seconds
        elif now > self._deadline:
            return None
        if self._should_abandon():
            return None
        number = next(self._numbers, None)
        if number is not None:
            self._begun_at[number] = now
        return number

    def _note_end(self, number: int) -> None:
        self.seconds += (time.monotonic() - self._begun_at.pop(number)) / self._width

    def add(self, block: Block) -> None:
        self._watchdog.is_paused = True
        try:
            episode = self._assembler.add(block)
            if episode:
                self._keep(episode, block.bytes)
                self._note_end(int(episode.key))
        except EpisodeError as error:
            raise Aborted(EpisodeError(f"Episode {block.take.key} of {self._name!r}: {error}")) from error
        except Exception as error:
            raise Aborted(error) from error
        finally:
            self._watchdog.beats += 1
            self._watchdog.is_paused = False

    def _keep(self, episode: EpisodeData, size: int) -> None:
        if self._bounds:
            self._bounds.check(episode.columns, episode.key)
        if self._where is None:
            self.writer.add(episode, int(episode.key))
            return
        self._held.append(episode)
        self._held_bytes += size
        if len(self._held) >= _EPISODES_PER_TEST or self._held_bytes >= _BYTES_PER_TEST:
            self._store_held()

    def _store_held(self) -> None:
        """Test the episodes that wait for the condition, and write those that meet it."""
        if not self._where or not self._held:
            return
        rows = [describe_episode(episode)[0] for episode in self._held]
        verdicts = self._where.test(index_columns(EPISODES.rows(rows), self._name))
        for row, meets in zip(rows, verdicts, strict=True):
            episode = self._held.popleft()
            if meets:
                self.writer.add(episode, int(episode.key))
            else:
                known = {name: row[name] for name in KEPT_OF_FILTERED}
                self.writer.set_aside(episode.key, int(episode.key), FILTERED, "--where", **known)
        self._held_bytes = 0

    def drop(self, buffer: EpisodeBuffer) -> None:
        self._assembler.drop(buffer)

    def fail(self, number: int, reason: str, cause: BaseException) -> None:
        self.failures[number] = reason
        self.trace = self.trace or "".join(traceback.format_exception(cause))
        self.writer.set_aside(str(number), number, FAILED, reason, **self.script.failure(number))
        self._note_end(number)

    def finish(self) -> Batch:
        started = time.monotonic()
        with self.writer:
            self._store_held()
            batch = self.writer.finish()
        self.seconds += time.monotonic() - started
        return batch
