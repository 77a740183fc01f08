"""The work of one task: a run of adjacent episodes, from the source into shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.containers.account import Account
from ...operators.corpus.comparing.distortion import Distortion
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index.datasets import DatasetEntry
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.provenance import Provenance, Row
from ...operators.corpus.index.schemas import EPISODES, FAILED, FILTERED, LIVE, with_values
from ...operators.corpus.reading.where import Where
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.writing.batch import Batch, BatchWriter
from ...operators.corpus.writing.checks import first_nan
from ...operators.corpus.writing.likeness import has_fewer_cameras
from ...operators.corpus.writing.quality import QualityMeter
from ...operators.corpus.writing.replacement import (
    Kept,
    RereadVerdict,
    Terms,
    as_outdated,
    is_outdated,
    pieces_left,
    version_of,
)
from ...operators.errors import EpisodeError, RollmillError
from ...operators.model.columns import as_column
from ...operators.model.episode import EpisodeData
from ...operators.model.schema import Shapes
from ...operators.pieces import cut
from ...operators.sources.blame import blame, is_source_fault
from ...operators.sources.source import Entry, NoSteps, Source
from ...operators.transforms import Changes, Dropped
from ..runtime import should_stop
from .planning.worklist import Worklist
from .recipe import IN_PIECES, ConvertRecipe, comparable
from .survey import Survey

BYTES_PER_SECOND = 150e6  # A rough rate on one core, for cutting the work and deciding on Ray.
_BYTES_PER_ENTRY = 200_000  # Opening an episode costs about as much as this much data.
_SMALLEST_TASK, _LARGEST_TASK = 8 * 2**20, 512 * 2**20
_TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class ConvertPiece:
    """The entries that one task reads, each with its place in the dataset."""

    recipe: ConvertRecipe
    shapes: Shapes
    entries: Worklist
    dataset: DatasetEntry | None  # If the corpus may have rows for these entries.
    terms: Terms
    starts_overwrite: bool
    only_confirms: bool  # That the episodes are still those that are stored. It writes none.

    def __str__(self) -> str:
        keys = [entry.key for _, entry in self.entries]
        return f"episodes {keys[0]} to {keys[-1]} of {self.recipe.found.location}"


class Confirmed(NamedTuple):
    """A stored episode that was found equal to its source's."""

    version: str | None  # These two tell whether its row is still the one that was compared.
    revision: int | None
    absent: list[str]  # What the source lacks of it now.
    planned: str  # The source's version.


class LeftOut(NamedTuple):
    """A stored episode that is now filtered."""

    reason: str
    planned: str  # The source's version.


@dataclass
class ConvertOutcome:
    """What a task made of each of its entries."""

    account: Account
    changes: Changes = field(default_factory=Changes)
    batch: Batch = field(default_factory=lambda: Batch(EPISODES.rows([]), [], {}))
    failures: dict[str, RollmillError] = field(default_factory=dict)
    distortions: dict[str, Distortion] = field(default_factory=dict)
    frames_checked: int = 0
    # Keys that have no row in the batch:
    same: dict[str, Confirmed] = field(default_factory=dict)
    kept: dict[str, Kept] = field(default_factory=dict)
    left_out: dict[str, LeftOut] = field(default_factory=dict)
    # Keys that name other episodes than before.
    others: set[str] = field(default_factory=set)
    pieces: dict[str, list[str]] = field(default_factory=dict)  # The keys that a transform made of an entry.
    piece_batch: Batch = field(default_factory=lambda: Batch(EPISODES.rows([]), [], {}))  # Their rows.

    @property
    def keys(self) -> list[str]:
        return [*self.batch.rows["key"].to_pylist(), *self.same, *self.kept, *self.left_out]


def cost(entry: Entry) -> int:
    return entry.size + _BYTES_PER_ENTRY


def total_cost(entries: Worklist) -> int:
    return sum(entries.sizes) + len(entries) * _BYTES_PER_ENTRY


def task_size_for(total: int, workers: int) -> int:
    """As large as keeps every worker busy to the end, since each task reopens the source and ends its own shard."""
    share = total // (_TASKS_PER_WORKER * workers) if workers > 1 else _LARGEST_TASK
    return min(max(share, _SMALLEST_TASK), _LARGEST_TASK)


def runs(entries: Sequence[Entry], task_size: int) -> list[slice]:
    """Adjacent entries in tasks of about equal size."""
    return _runs([entry.size for entry in entries], [entry.follows for entry in entries], task_size)


def _runs(sizes: Sequence[int], follows: Sequence[int], task_size: int) -> list[slice]:
    costs = np.asarray(sizes, np.int64) + _BYTES_PER_ENTRY
    share = costs.sum() / max(1, math.ceil(costs.sum() / task_size))
    return [slice(run.start, run.stop) for run in cut(costs, share, follows=follows)]


def plan_pieces(surveys: Sequence[Survey], task_size: int | None, workers: int) -> list[ConvertPiece]:
    """Unless a size is asked for, each worker's last task is halved, so that they finish closer together."""

    def split(pieces: Sequence[ConvertPiece], size: int) -> list[ConvertPiece]:
        return [
            replace(piece, entries=piece.entries.part(run))
            for piece in pieces
            for run in _runs(piece.entries.sizes, piece.entries.follows, size)
        ]

    wholes = [
        ConvertPiece(
            each.recipe,
            each.shapes,
            entries,
            each.dataset,
            each.terms,
            each.starts_overwrite,
            confirms,
        )
        for each in surveys
        for entries, confirms in ((each.to_confirm, True), (each.todo, False))
    ]
    size = task_size or task_size_for(sum(total_cost(whole.entries) for whole in wholes), workers)
    pieces = split(wholes, size)
    if task_size or workers == 1:
        return pieces
    return pieces[:-workers] + split(pieces[-workers:], max(size // 2, _SMALLEST_TASK))


@dataclass(frozen=True)
class Converter:
    """The function that workers call for each piece."""

    store: CorpusFiles
    index: Index | None  # As it was when the job was planned.
    skip_errors: bool
    check: bool

    def __call__(self, piece: ConvertPiece) -> ConvertOutcome:
        with BatchWriter(self.store, piece.recipe.layout, piece.shapes) as writer, piece.recipe.open() as source:
            source.expected = [entry for _, entry in piece.entries]
            source.stored_shapes = piece.shapes
            task = _Task(piece, self.index, source, writer, self.check)
            outcome = task.outcome
            for position, entry in piece.entries:
                has_failed = outcome.failures and not self.skip_errors
                is_refuted = outcome.others and piece.only_confirms
                if should_stop() or has_failed or is_refuted:
                    break
                task.convert(position, entry)
            outcome.batch = task.finish()
        outcome.distortions, checked = task.meter.measure(self.store, outcome.batch)
        outcome.frames_checked += checked
        task.set_pieces_apart()
        return outcome


class _Task:
    """Converts a piece's episodes one by one, and writes only those that are to be stored."""

    def __init__(
        self, piece: ConvertPiece, index: Index | None, source: Source, writer: BatchWriter, check: bool
    ) -> None:
        self.outcome, self.meter = ConvertOutcome(source.account), QualityMeter(check=check)
        self._piece, self._index, self._source, self._writer, self._check = piece, index, source, writer, check
        self._where = None
        if piece.recipe.where is not None:
            self._where = Where(piece.recipe.where)
        self._piece_keys: list[str] = []
        self._lacking: dict[str, Provenance] = {}
        self._stored: dict[str, Row] = {}
        if index and piece.dataset:
            rows = index.find(piece.dataset.id, [entry.key for _, entry in piece.entries]).drop_columns("added_at")
            if piece.starts_overwrite:
                rows = as_outdated(rows)
            self._stored = {row["key"]: row for row in rows.to_pylist()}

    def convert(self, position: int, entry: Entry) -> None:
        recipe, outcome = self._piece.recipe, self.outcome
        try:
            episodes = recipe.read(self._source, entry, outcome.changes)
            episode = episodes[0]
            if episode.key != entry.key:
                self._convert_pieces(position, entry, episodes)
            elif self._where and not recipe.selects(self._where, episode):
                self._leave_out(position, entry, "--where", episode)
            elif self._is_to_be_stored(entry, episode):
                self._store(position, entry, episode)
        except Dropped as reason:
            self._leave_out(position, entry, str(reason))
        except NoSteps as reason:
            outcome.account.warn(f"Episode {entry.key} was left out: {reason}")
            self._leave_out(position, entry, str(reason), shows_less=True)
        except Exception as error:
            if not is_source_fault(error):
                raise
            outcome.failures[entry.key] = blame(recipe.found.location, error, entry.key)
            self._writer.set_aside(entry.key, position, FAILED, str(outcome.failures[entry.key]), entry.version)

    def finish(self) -> Batch:
        batch = self._writer.finish()
        if not self._lacking:
            return batch
        notes = [self._lacking.get(key, Provenance()).to_reason(None) for key in batch.rows["key"].to_pylist()]
        reasons = pc.coalesce(pa.array(notes, pa.string()), batch.rows["reason"])
        return replace(batch, rows=with_values(batch.rows, reason=reasons))

    def set_pieces_apart(self) -> None:
        """Leave the batch one row for each entry."""
        if not self._piece_keys:
            return
        batch = self.outcome.batch
        is_piece = pc.is_in(batch.rows["key"], pa.array(self._piece_keys))
        self.outcome.batch = replace(batch, rows=batch.rows.filter(pc.invert(is_piece)))
        self.outcome.piece_batch = replace(batch, rows=batch.rows.filter(is_piece))

    def _convert_pieces(self, position: int, entry: Entry, episodes: list[EpisodeData]) -> None:
        """An entry's pieces are stored together, or stay together as they are."""
        piece, outcome = self._piece, self.outcome
        if self._where:
            episodes = [episode for episode in episodes if piece.recipe.selects(self._where, episode)]
        if not episodes:
            raise Dropped("--where")
        verdicts = self._judge_pieces(entry, episodes)
        kept = [verdict for verdict in verdicts.values() if isinstance(verdict, Kept)]
        old = self._stored.get(entry.key)
        if kept:
            outcome.kept[entry.key] = kept[0]
            return
        if old and old["state"] == FILTERED and all(verdicts.get(e.key) is RereadVerdict.SAME for e in episodes):
            outcome.same[entry.key] = Confirmed(version_of(old), old["revision"], [], entry.version)
        elif piece.only_confirms:
            outcome.others.add(entry.key)
        else:
            for episode in episodes:
                self._piece_keys.append(episode.key)
                self._store(position, replace(entry, key=episode.key), episode)
            outcome.others |= {key for key, verdict in verdicts.items() if verdict is RereadVerdict.OTHER}
            self._leave_out(position, entry, IN_PIECES)
        outcome.pieces[entry.key] = [episode.key for episode in episodes]

    def _judge_pieces(self, entry: Entry, episodes: list[EpisodeData]) -> dict[str, RereadVerdict | Kept]:
        piece, by_key = self._piece, {episode.key: episode for episode in episodes}
        if self._index is None or piece.dataset is None:
            return {}
        rows = self._index.find(piece.dataset.id, list(by_key)).drop_columns("added_at")
        if piece.starts_overwrite:
            rows = as_outdated(rows)
        verdicts: dict[str, RereadVerdict | Kept] = {}
        for old in rows.to_pylist():
            key, absent = old["key"], self._source.absent_parts
            if old["state"] == LIVE or pieces_left(self._index, old):
                verdicts[key] = piece.terms.judge(
                    self._index, old, by_key[key], entry.version, absent, piece.recipe.layout
                )
            elif is_outdated(old):  # An overwrite gives up a split by hand, and keeps a deletion.
                verdicts[key] = RereadVerdict.REPLACE
                if old["reason"]:
                    verdicts[key] = RereadVerdict.OTHER
            else:
                verdicts[key] = RereadVerdict.SAME
        return verdicts

    def _is_to_be_stored(self, entry: Entry, episode: EpisodeData) -> bool:
        piece, outcome = self._piece, self.outcome
        if self._index is None or entry.key not in self._stored:
            return True
        old = self._stored[entry.key]
        episode = comparable(episode, self._source, old)
        absent = self._absent_parts(old, episode)
        verdict = piece.terms.judge(self._index, old, episode, entry.version, absent, piece.recipe.layout)
        if isinstance(verdict, Kept):
            outcome.kept[entry.key] = verdict
            return False
        if verdict is RereadVerdict.SAME:
            lacking = Provenance().lacking(self._source.absent_parts)
            outcome.same[entry.key] = Confirmed(version_of(old), old["revision"], lacking.absent, entry.version)
            return False
        if piece.only_confirms:
            _read_through(episode)
        if verdict is RereadVerdict.OTHER or piece.only_confirms:
            outcome.others.add(entry.key)
        return not piece.only_confirms

    def _absent_parts(self, old: Row, episode: EpisodeData | None) -> Sequence[str]:
        """What the source lacks of the episode just read, less the cameras that the stored one did not have either."""
        parts, cameras = self._source.absent_parts, self._source.absent_cameras
        if not cameras or episode is None or self._index is None or old["state"] != LIVE:
            return parts
        if has_fewer_cameras(self._index, old, episode):
            return parts
        return [part for part in parts if part not in cameras]

    def _store(self, position: int, entry: Entry, episode: EpisodeData) -> None:
        if "reward" in episode.columns:
            row = first_nan(episode.columns["reward"])
            if row is not None:
                self.outcome.account.warn(f"Episode {entry.key}: the reward is NaN at step {row}. It was kept.")
        if self._check:
            self.outcome.frames_checked += _decode_copies(episode, self._piece.recipe.layout)
        self.meter.watch(episode, self._writer.add(episode, position, entry.version))
        if self._source.absent_parts:
            self._lacking[entry.key] = Provenance().lacking(self._source.absent_parts)

    def _leave_out(
        self, position: int, entry: Entry, reason: str, episode: EpisodeData | None = None, *, shows_less: bool = False
    ) -> None:
        old = self._stored.get(entry.key)
        if old and self._index and pieces_left(self._index, old):
            self.outcome.kept[entry.key] = Kept.EDITED
        elif old is None or old["state"] != LIVE:
            self._writer.set_aside(entry.key, position, FILTERED, reason, entry.version)
        elif self._piece.terms.spares(old, entry.version, self._absent_parts(old, episode), shows_less=shows_less):
            self.outcome.kept[entry.key] = Kept.LESS
        elif self._piece.only_confirms:
            self.outcome.others.add(entry.key)
        else:
            self.outcome.left_out[entry.key] = LeftOut(reason, entry.version)


def _read_through(episode: EpisodeData) -> None:
    """Let a damaged source fail as such, where it would otherwise pass for a changed one."""
    for column in episode.columns.values():
        for _ in as_column(column).blocks():
            pass


def _decode_copies(episode: EpisodeData, layout: Layout) -> int:
    """Decode the frames that will be stored as they are, so that damage inside one fails its episode. Counts them."""
    frames = 0
    for name, values in episode.columns.items():
        column = as_column(values)
        if column.codec is None or column.codec.is_compressor:
            continue
        if layout.storage_for(name, column).codec == column.codec:
            try:
                frames += sum(map(len, column.blocks()))
            except EpisodeError as error:
                raise EpisodeError(f"In {name!r}: {error}") from error
    return frames
