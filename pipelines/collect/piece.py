"""The work of one actor: runs of episode numbers, played into shards."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import psutil

from ...operators.capture.assembler import Assembler
from ...operators.capture.episode_buffer import Block, EpisodeBuffer
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index.schemas import EPISODES, FAILED, FILTERED
from ...operators.corpus.reading.where import Where, index_columns
from ...operators.corpus.writing.batch import Batch, BatchWriter, describe_episode
from ...operators.envs.recipe import describe_environment, describe_spec
from ...operators.envs.seeds import Seeds
from ...operators.envs.watchdog import Hung, Watchdog
from ...operators.errors import EpisodeError, UserCodeError
from ...operators.model.episode import EpisodeData
from ...operators.storage import Location, ScratchFolder
from ...operators.units import format_duration
from ..runtime import WornOut, should_stop
from .player import Player
from .recipe import CollectRecipe

_TOLERATED_GROWTH = 2 * 2**30
# A condition costs a millisecond whether it tests one episode or hundreds.
_EPISODES_PER_TEST, _BYTES_PER_TEST = 500, 16 * 2**20
_KEPT_OF_FILTERED = ("num_steps", "seed", "total_reward", "success", "complete")


@dataclass(frozen=True)
class CollectPiece:
    """Some episode numbers for one worker to play."""

    numbers: range
    seconds: float  # No episode begins after this long. The rest of the numbers go back to the job.
    failures_allowed: int
    is_suspect: bool = False  # It was cut from a piece that kept killing its worker.

    def __str__(self) -> str:
        return f"episodes {self.numbers[0]} to {self.numbers[-1]}"


@dataclass
class CollectOutcome:
    """What came of a piece."""

    batch: Batch
    description: dict[str, Any]  # The dataset's metadata.
    seconds: float
    memory: int
    warnings: dict[str, str]
    failures: dict[int, str] = field(default_factory=dict)
    trace: str | None = None  # Of the first failure.


class _Aborted(BaseException):
    """Carries a failure of our own, such as a full disk, past the handlers for the user's code."""


@dataclass
class Collector:
    """Plays pieces into shards. It lives as long as its actor, and so do the environments and the policy."""

    recipe: CollectRecipe
    store: CorpusFiles | None  # None for a trial, whose shards are only measured.
    slots: int
    step_timeout: float
    is_on_actor: bool = False
    memory_limit: int | None = None
    _player: Player | None = None
    _memory = 0

    def __call__(self, piece: CollectPiece) -> CollectOutcome:
        if self.is_on_actor and self.memory_limit and self._memory > self.memory_limit:
            raise WornOut
        if self._player is None:
            self._watchdog = Watchdog(self.step_timeout, may_exit=self.is_on_actor)
        store = self.store
        if store is None:
            scratch = ScratchFolder()
            store = CorpusFiles(Location.parse(scratch.path))
        with BatchWriter(store, self.recipe.layout) as writer:
            try:
                with self._watchdog.watching():
                    if self._player is None:
                        self._player = self._set_up()
                    started = time.monotonic()
                    receiver = self._receiver(piece, self._player, writer)
                    self._player.play(receiver)
            except _Aborted as aborted:
                raise aborted.args[0] from aborted.args[0].__cause__
            except Hung:
                raise UserCodeError(
                    f"Making the environment and the policy took over {format_duration(self.step_timeout)}. "
                    "If that is to be expected, raise --step-timeout."
                ) from None
            receiver.store_held()
            batch = writer.finish()
        self._memory = _memory_in_use()
        if self.is_on_actor:
            self.memory_limit = self.memory_limit or self._memory + _TOLERATED_GROWTH
        seconds = time.monotonic() - started
        return CollectOutcome(
            batch, self._description, seconds, self._memory, self._warnings, receiver.failures, receiver.trace
        )

    def _receiver(self, piece: CollectPiece, player: Player, writer: BatchWriter) -> _PieceReceiver:
        fps, warn = self._description.get("fps"), self._warnings.setdefault
        assembler = Assembler(player.spaces, self.recipe.layout, fps, warn, block_bytes=player.block_bytes)
        return _PieceReceiver(piece, player.slots, self.recipe, assembler, writer, self._where, self._watchdog)

    def _set_up(self) -> Player:
        self._warnings: dict[str, str] = {}
        player = Player(self.recipe, self.slots, self._watchdog, self._warnings.setdefault)
        self._where: Where | None = None
        if self.recipe.where is not None:
            self._where = Where(self.recipe.where)
        self._description = describe_environment(player.spaces, describe_spec(player.env.spec), player.env.metadata)
        self._description["versions"] = self.recipe.versions(player.env)
        return player

    def for_actors(self) -> Collector:
        return Collector(self.recipe, self.store, self.slots, self.step_timeout, True, self.memory_limit)

    def close(self) -> None:
        if self._player:
            self._player.close()


def _memory_in_use() -> int:
    """The bytes that this process takes, with its children, in which some simulators run."""
    me = psutil.Process()
    total = 0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


class _PieceReceiver:
    """Hands one piece's numbers to the player, and takes the episodes off it."""

    def __init__(
        self,
        piece: CollectPiece,
        slots: int,
        recipe: CollectRecipe,
        assembler: Assembler,
        writer: BatchWriter,
        where: Where | None,
        watchdog: Watchdog,
    ) -> None:
        self.failures: dict[int, str] = {}
        self.trace: str | None = None
        self._piece, self._recipe, self._assembler = piece, recipe, assembler
        self._writer, self._where, self._watchdog = writer, where, watchdog
        self._numbers = iter(piece.numbers)
        self._empty_slots = slots
        self._deadline = 0.0
        self._held: deque[EpisodeData] = deque()
        self._held_bytes = 0

    def next_number(self) -> int | None:
        if self._empty_slots:  # However slow the resets, a batch is filled once.
            self._empty_slots -= 1
            self._deadline = time.monotonic() + self._piece.seconds
        elif time.monotonic() > self._deadline:
            return None
        if self.should_abandon():
            return None
        return next(self._numbers, None)

    def should_abandon(self) -> bool:
        """Whether to give up the episodes in play. The next run plays them from their start, so none is favoured."""
        return should_stop() or len(self.failures) > self._piece.failures_allowed

    def add(self, block: Block) -> None:
        self._watchdog.is_paused = True
        try:
            episode = self._assembler.add(block)
            if episode:
                self._keep(episode, block.bytes)
        except EpisodeError as error:
            raise _Aborted(EpisodeError(f"Episode {block.take.key} of {self._recipe.name!r}: {error}")) from error
        except Exception as error:
            raise _Aborted(error) from error
        finally:
            self._watchdog.beats += 1
            self._watchdog.is_paused = False

    def _keep(self, episode: EpisodeData, size: int) -> None:
        if self._where is None:
            self._writer.add(episode, int(episode.key))
            return
        self._held.append(episode)
        self._held_bytes += size
        if len(self._held) >= _EPISODES_PER_TEST or self._held_bytes >= _BYTES_PER_TEST:
            self.store_held()

    def store_held(self) -> None:
        """Test the episodes that wait for the condition, and write those that meet it."""
        if not self._where or not self._held:
            return
        rows = [describe_episode(episode)[0] for episode in self._held]
        verdicts = self._where.test(index_columns(EPISODES.rows(rows), self._recipe.name))
        for row, meets in zip(rows, verdicts, strict=True):
            episode = self._held.popleft()
            if meets:
                self._writer.add(episode, int(episode.key))
            else:
                known = {name: row[name] for name in _KEPT_OF_FILTERED}
                self._writer.set_aside(episode.key, int(episode.key), FILTERED, "--where", **known)
        self._held_bytes = 0

    def fail(self, number: int, buffer: EpisodeBuffer | None, reason: str, cause: BaseException) -> None:
        if buffer:
            self._assembler.drop(buffer)
        self.failures[number] = reason
        self.trace = self.trace or "".join(traceback.format_exception(cause))
        seed = Seeds(self._recipe.seed, "environment")[number]
        self._writer.set_aside(str(number), number, FAILED, reason, seed=seed)
