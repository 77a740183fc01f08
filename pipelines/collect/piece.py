"""The work of one actor: runs of episode numbers, played into shards."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import pyarrow as pa

from ...operators.capture.assembler import Assembler
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.reading.where import Where
from ...operators.corpus.writing.batch import Batch, BatchWriter
from ...operators.envs.playing.player import Player, PolicyClients
from ...operators.envs.policies.actions import ActionBounds
from ...operators.envs.policies.client import Replica
from ...operators.envs.recipe import describe_environment, describe_spec
from ...operators.envs.watchdog import Hung, Watchdog
from ...operators.errors import RollmillError, UserCodeError
from ...operators.storage import Location, ScratchFolder
from ...operators.units import format_duration
from ..runtime import WornOut, should_stop
from .backlog import CollectPiece
from .receiver import Aborted, PieceReceiver
from .recipe import CollectRecipe

_TOLERATED_GROWTH = 2 * 2**30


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
    error: RollmillError | None = None  # It ends the run, once what was finished has been taken.


@dataclass(frozen=True)
class WorkerSetup:
    """How episodes are played. None of it changes them."""

    width: int  # Environments for each worker.
    step_timeout: float
    max_batch: int
    memory_limit: int | None = None
    replicas: Sequence[Replica] = ()
    is_on_actor: bool = False


class Collector:
    """Plays pieces into shards. It lives as long as its actor, and so do the environments and the policy.

    Pieces overlap, to keep the policy's batches full: the last episodes of one go on beside the first of the next.
    """

    def __init__(self, recipes: Sequence[CollectRecipe], store: CorpusFiles | None, setup: WorkerSetup) -> None:
        """`recipes` are the tasks'. Without a store it is a trial, whose shards are only measured."""
        self.recipes, self.store, self.setup = recipes, store, setup
        self._player: Player | None = None
        self._open: list[PieceReceiver] = []
        self._descriptions: dict[int, dict[str, Any]] = {}
        self._warnings: dict[str, str] = {}
        self._memory, self._memory_limit = 0, setup.memory_limit

    def __call__(self, piece: CollectPiece | None) -> dict[CollectPiece, CollectOutcome]:
        """Begin a piece's episodes, or with None finish an earlier one. Returns the pieces that are finished."""
        if self._is_worn_out() and not self._open:
            raise WornOut
        player, error = self._player or self._set_up(), None
        try:
            self._play(player, piece)
        except RollmillError as failure:
            if not self._open:
                raise
            error = failure
            if self.setup.is_on_actor:  # Its traceback stays behind.
                error.add_note("".join(traceback.format_exception(error)))
        if error or self._should_abandon():
            player.abandon()
        in_play = player.in_play()
        finished = [receiver for receiver in self._open if receiver not in in_play]
        self._open = [receiver for receiver in self._open if receiver in in_play]
        outcomes = {receiver.piece: self._outcome(receiver) for receiver in finished}
        if error:
            outcomes[finished[-1].piece].error = error
        return outcomes

    def _set_up(self) -> Player:
        policies, warn = self._policies(), self._warnings.setdefault
        self._player = Player(policies, self.setup.width, self._watchdog, warn, self._should_abandon)
        return self._player

    def _policies(self) -> PolicyClients:
        """Set up what lasts from piece to piece, but for the environments."""
        setup, recipe, warn = self.setup, self.recipes[0], self._warnings.setdefault
        pa.array([0])  # Arrow's first array imports pandas, if it is there. Later that would hold up a whole batch.
        self._watchdog = Watchdog(setup.step_timeout, may_exit=setup.is_on_actor)
        self._where = None
        if recipe.where is not None:
            self._where = Where(recipe.where)
        self._store = self.store
        if self._store is None:
            self._scratch = ScratchFolder()
            self._store = CorpusFiles(Location.parse(self._scratch.path))
        return PolicyClients(recipe.policy, setup.replicas, setup.max_batch, self._watchdog, warn)

    def _play(self, player: Player, piece: CollectPiece | None) -> None:
        try:
            with self._watching():
                if piece is None:
                    player.finish_one()
                    return
                for task in piece.also_makes:
                    player.prepare(self.recipes[task].script)
                self._open.append(self._receiver(player, piece))
                player.play(self._open[-1])
                # No other piece may share the blame for a crash, or be lost with a worker that is to be replaced.
                while (piece.is_suspect or self._is_worn_out()) and player.in_play() and not self._should_abandon():
                    player.finish_one()
        except Aborted as aborted:
            self._discard()
            raise aborted.args[0] from aborted.args[0].__cause__

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            with self._watchdog.watching():
                yield
        except Hung:
            raise UserCodeError(
                f"Making the environment and the policy took over {format_duration(self.setup.step_timeout)}. "
                "If that is to be expected, raise --step-timeout."
            ) from None

    def _receiver(self, player: Player, piece: CollectPiece) -> PieceReceiver:
        recipe, warn = self.recipes[piece.task], self._warnings.setdefault
        env, policy = player.prepare(recipe.script)
        spaces = env.observation_space, env.action_space
        if piece.task not in self._descriptions:
            description = describe_environment(spaces, describe_spec(env.spec), env.metadata)
            self._descriptions[piece.task] = description | {"versions": recipe.versions(env)}
        fps, bounds = self._descriptions[piece.task].get("fps"), None
        if recipe.policy.factory is not None:
            bounds = ActionBounds(spaces[1], warn)
        assert self._store is not None
        return PieceReceiver(
            piece,
            recipe,
            policy,
            BatchWriter(self._store, recipe.layout),
            assembler=Assembler(spaces, recipe.layout, fps, warn, block_bytes=player.block_bytes),
            bounds=bounds,
            where=self._where,
            width=player.width,
            watchdog=self._watchdog,
            should_abandon=self._should_abandon,
        )

    def _should_abandon(self) -> bool:
        """Whether to give up the episodes in play. The next run plays them from their start, so none is favoured."""
        if should_stop():
            return True
        failures = sum([len(receiver.failures) for receiver in self._open])
        return failures > 0 and failures > self._open[-1].piece.failures_allowed

    def _outcome(self, receiver: PieceReceiver) -> CollectOutcome:
        batch = receiver.finish()
        self._measure_memory()
        description = self._descriptions[receiver.piece.task]
        return CollectOutcome(
            batch, description, receiver.seconds, self._memory, self._warnings, receiver.failures, receiver.trace
        )

    def _measure_memory(self) -> None:
        self._memory = _memory_in_use()
        self._memory_limit = self._memory_limit or self._memory + _TOLERATED_GROWTH

    def _is_worn_out(self) -> bool:
        return self.setup.is_on_actor and self._memory > (self._memory_limit or self._memory)

    def _discard(self) -> None:
        while self._open:
            self._open.pop().writer.discard()

    def close(self) -> None:
        self._discard()
        if self._player:
            self._player.close()


def _memory_in_use() -> int:
    """The bytes that this process takes, with its children, in which some simulators run."""
    me = psutil.Process()
    total = 0
    for process in (me, *_descendants(me)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _descendants(me: psutil.Process) -> list[psutil.Process]:
    """Listing them reads every process of the machine, so first ask whether there are any."""
    if hasattr(os, "waitid"):
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return []
    return me.children(recursive=True)
