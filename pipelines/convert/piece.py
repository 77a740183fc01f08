"""The work of one task: a run of adjacent episodes, from the source into shards."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...operators.codecs.encoded import EncodedColumn
from ...operators.codecs.video import VideoColumn
from ...operators.corpus.batch import Batch, BatchWriter, describe_episode
from ...operators.corpus.checks import first_nan
from ...operators.corpus.datasets import Shapes
from ...operators.corpus.layout import Layout
from ...operators.corpus.quality import Distortion, QualityMeter
from ...operators.corpus.store import Store
from ...operators.corpus.tables import EPISODES, FAILED, FILTERED
from ...operators.corpus.where import Where, index_columns
from ...operators.episode import EpisodeData
from ...operators.errors import EpisodeError, RollmillError
from ...operators.formats.blame import blame, is_source_fault
from ...operators.formats.source import Account, Entry, NoSteps
from ...operators.transforms import Changes, Dropped
from ..runtime import should_stop
from .recipe import Recipe
from .survey import Survey

BYTES_PER_SECOND = 150e6  # A rough rate on one core, for cutting the work and deciding on Ray.
_BYTES_PER_ENTRY = 200_000  # Opening an episode costs about as much as this much data.
_SMALLEST_TASK, _LARGEST_TASK = 8 * 2**20, 512 * 2**20
_TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class Piece:
    recipe: Recipe
    shapes: Shapes
    entries: list[tuple[int, Entry]]

    def __str__(self) -> str:
        return f"episodes {self.entries[0][1].key} to {self.entries[-1][1].key} of {self.recipe.found.location}"


@dataclass
class Outcome:
    batch: Batch
    account: Account
    changes: Changes
    failures: dict[str, RollmillError] = field(default_factory=dict)
    distortions: dict[str, Distortion] = field(default_factory=dict)
    frames_checked: int = 0


def cost(entry: Entry) -> int:
    return entry.size + _BYTES_PER_ENTRY


def task_size_for(total_cost: int, workers: int) -> int:
    """As large as keeps every worker busy to the end, since each task reopens the source and ends its own shard."""
    share = total_cost // (_TASKS_PER_WORKER * workers) if workers > 1 else _LARGEST_TASK
    return min(max(share, _SMALLEST_TASK), _LARGEST_TASK)


def runs(entries: Sequence[Entry], task_size: int) -> Iterator[slice]:
    """Adjacent entries in tasks of about equal size."""
    total = sum(map(cost, entries))
    share = total / max(1, math.ceil(total / task_size))
    start, spent, tasks = 0, 0, 1
    for stop, entry in enumerate(entries, start=1):
        spent += cost(entry)
        if stop == len(entries) or (spent >= tasks * share and not entries[stop].follows):
            yield slice(start, stop)
            start, tasks = stop, int(spent / share) + 1


def cut(surveys: Sequence[Survey], task_size: int | None, workers: int) -> list[Piece]:
    """Unless a size is asked for, each worker's last task is halved, so that they finish closer together."""

    def split(pieces: Sequence[Piece], size: int) -> list[Piece]:
        return [
            replace(piece, entries=piece.entries[run])
            for piece in pieces
            for run in runs([entry for _, entry in piece.entries], size)
        ]

    size = task_size or task_size_for(sum(cost(entry) for each in surveys for _, entry in each.todo), workers)
    pieces = split([Piece(each.recipe, each.shapes, each.todo) for each in surveys], size)
    if task_size or workers == 1:
        return pieces
    return pieces[:-workers] + split(pieces[-workers:], max(size // 2, _SMALLEST_TASK))


@dataclass(frozen=True)
class Converter:
    store: Store
    skip_errors: bool
    check: bool

    def __call__(self, piece: Piece) -> Outcome:
        recipe = piece.recipe
        failures: dict[str, RollmillError] = {}
        changes = Changes()
        where = None if recipe.where is None else Where(recipe.where)
        meter, copies_checked = QualityMeter(check=self.check), 0
        with BatchWriter(self.store, recipe.layout, piece.shapes) as writer, recipe.open() as source:
            source.expected = [entry for _, entry in piece.entries]
            for position, entry in piece.entries:
                if should_stop() or (failures and not self.skip_errors):
                    break
                try:
                    episode = recipe.read(source, entry, changes)
                    if where and not _meets(where, recipe.name, episode):
                        writer.set_aside(entry.key, position, FILTERED, "--where", entry.version)
                        continue
                    if "reward" in episode.columns and (row := first_nan(episode.columns["reward"])) is not None:
                        source.account.warn(f"Episode {entry.key}: the reward is NaN at step {row}. It was kept.")
                    if self.check:
                        copies_checked += _decode_copies(episode, recipe.layout)
                    meter.watch(episode, writer.add(episode, position, entry.version))
                except Dropped as reason:
                    writer.set_aside(entry.key, position, FILTERED, str(reason), entry.version)
                except NoSteps as reason:
                    source.account.warn(f"Episode {entry.key} was left out: {reason}")
                    writer.set_aside(entry.key, position, FILTERED, str(reason), entry.version)
                except Exception as error:
                    if not is_source_fault(error):
                        raise
                    failures[entry.key] = blame(recipe.found.location, error, entry.key)
                    writer.set_aside(entry.key, position, FAILED, str(failures[entry.key]), entry.version)
            batch = writer.finish()
        distortions, checked = meter.measure(self.store, batch)
        return Outcome(batch, source.account, changes, failures, distortions, checked + copies_checked)


def _decode_copies(episode: EpisodeData, layout: Layout) -> int:
    """Decode the frames that will be stored as they are, so that damage inside one fails its episode. Counts them."""
    frames = 0
    for name, column in episode.columns.items():
        if not isinstance(column, EncodedColumn | VideoColumn) or column.codec.is_compressor:
            continue
        if layout.storage_for(name, column).codec == column.codec:
            try:
                frames += sum(map(len, column.blocks()))
            except EpisodeError as error:
                raise EpisodeError(f"In {name!r}: {error}") from error
    return frames


def _meets(where: Where, dataset: str, episode: EpisodeData) -> bool:
    return bool(where.test(index_columns(EPISODES.rows([describe_episode(episode)[0]]), dataset))[0])
