"""`optimize --auto`: choosing a layout for each column that has none chosen yet."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ...operators.codecs.chunk import DELTA
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.schemas import EPISODES, live
from ...operators.corpus.shards.candidates import (
    BALANCED,
    BATCHES,
    OutOfTime,
    Trial,
    Verdict,
    chunk_lengths,
    corpus_candidates,
    search,
)
from ...operators.corpus.shards.choices import LayoutChoice
from ...operators.corpus.shards.description import STACK, TABLE, ColumnStorage, Shard
from ...operators.corpus.shards.encodings import encodings_for
from ...operators.corpus.shards.layout import LOSSLESS, Layout
from ...operators.errors import CorpusError, EpisodeError
from ...operators.model.columns import Column, LazyColumn, as_column, read_all
from ...operators.model.schema import ColumnType
from ...operators.records import MeasuredColumn
from ...operators.training.gathering import gatherer
from .estimate import sample_of, spread, try_storage
from .plan import measured_shards

_LEAST_BYTES = 4096  # Decoded. A smaller column waits until it has grown.
_WIDE_ROW_BYTES = 64


@dataclass
class _LosslessColumn:
    """The lossless part of a column of one type, over all datasets."""

    name: str
    type: ColumnType
    sizes: Counter[ColumnStorage] = field(default_factory=Counter)
    shards: dict[ColumnStorage, list[str]] = field(default_factory=lambda: defaultdict(list))
    has_gaps: bool = False
    datasets: set[int] = field(default_factory=set)

    @property
    def present(self) -> ColumnStorage:
        ((storage, _),) = self.sizes.most_common(1)
        return storage


@dataclass
class Measurements:
    choices: list[LayoutChoice] = field(default_factory=list)
    columns: list[MeasuredColumn] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stopped: bool = False  # Some columns are left for the next run.


def measure(index: Index, layout: Layout, asked: Layout, goal: str, must_stop: Callable[[], bool]) -> Measurements:
    """Choose for the columns that the `asked` options leave open, unless `layout` has a choice for the same goal."""
    result = Measurements()
    steps: Counter[int] = Counter()
    columns = _stored_columns(index, steps)
    for column in columns:
        decoded_bytes = column.type.row_bytes * sum(steps[dataset] for dataset in column.datasets)
        own_goal = _goal_for(column, goal, decoded_bytes)
        earlier = layout.chosen.get((column.name, column.type))
        if earlier and (earlier.goal == own_goal or (earlier.goal, goal) == (BATCHES, BALANCED)):
            continue
        if decoded_bytes < _LEAST_BYTES or asked.decides(column.name, column.present):
            continue
        if column.present.kind == TABLE and own_goal != BATCHES and not encodings_for(column.type):
            continue
        try:
            verdict = _search(index, layout, column, own_goal, must_stop)
        except OutOfTime:
            result.stopped = True
            result.warnings.append(f"The time limit came before {column.name!r} was measured. The next run goes on.")
            break
        except (CorpusError, EpisodeError) as error:
            result.warnings.append(f"No layout was chosen for {column.name!r}: {error}")
            continue
        if verdict:
            _note(result, column, own_goal, verdict, was_changed=bool(earlier and earlier.is_change))
    return result


def _stored_columns(index: Index, steps: Counter[int]) -> list[_LosslessColumn]:
    """It also counts the `steps` of each dataset."""
    columns: dict[tuple[str, ColumnType], _LosslessColumn] = {}
    for row in index.shard_rows():
        for name, stored in Shard.from_row(row).columns.items():
            storage = stored.storage
            if storage.type.is_numeric_tensor and not storage.depth and not (storage.codec and storage.codec.is_lossy):
                column = columns.setdefault((name, storage.type), _LosslessColumn(name, storage.type))
                column.sizes[storage] += stored.bytes
                column.shards[storage].append(row["id"])
                column.has_gaps |= "gaps" in stored.details
                column.datasets.add(row["dataset"])
    table = index.table(EPISODES)
    for part in table.parts:
        if part.first[0] == part.last[0]:
            steps[part.first[0]] += part.stats["steps"]
            continue
        sums = live(table.load(part)).group_by("dataset").aggregate([("num_steps", "sum")])
        steps.update({row["dataset"]: row["num_steps_sum"] for row in sums.to_pylist()})
    return list(columns.values())


def _goal_for(column: _LosslessColumn, goal: str, decoded_bytes: int) -> str:
    """A reader keeps small columns decoded. Of any other, each random row costs a whole row group or chunk."""
    is_wide = column.type.row_bytes >= _WIDE_ROW_BYTES and not (column.type.is_frame or column.type.is_frame_stack)
    if goal == BALANCED and is_wide and not column.has_gaps and decoded_bytes > gatherer.DECODED_BYTES:
        return BATCHES
    return goal


def _search(
    index: Index, layout: Layout, column: _LosslessColumn, goal: str, must_stop: Callable[[], bool]
) -> Verdict | None:
    if must_stop():
        raise OutOfTime
    present = column.present
    shards = measured_shards(index, set(spread(column.shards[present])))
    stored = sample_of(index, column.name, shards, chunk_lengths(column.type, goal)[-1])
    samples: list[Column] = [as_column(read_all(sample)) for sample in stored]
    decoded_bytes = column.type.row_bytes * sum(map(len, samples))
    if not decoded_bytes:
        return None

    def try_out(storage: ColumnStorage) -> Trial:
        size, seconds, _ = try_storage(layout, column.name, storage, samples)
        # What the first release cannot read waits for a corpus that it cannot open anyway.
        can_be_taken = bool(index.snapshot.features) or not _needs_version_2(storage)
        return Trial(storage, decoded_bytes / size, seconds, can_be_taken)

    first = try_out(replace(present, codec=present.codec and present.codec.with_defaults()))
    usual = Layout().storage_for(column.name, LazyColumn(column.type, 0, lambda start, stop: []))
    if present.kind == TABLE:
        usual = ColumnStorage(column.type, TABLE)
    return search(goal, first._replace(storage=present), corpus_candidates(present, goal), try_out, must_stop, usual)


def _needs_version_2(storage: ColumnStorage) -> bool:
    return storage.kind == STACK or bool(storage.codec and storage.codec.name == DELTA)


def _options_for(name: str, storage: ColumnStorage, chosen: ColumnStorage) -> str:
    """Those that ask for a layout of version 2 in place of the chosen one, for this column only."""
    if storage.chunk is None:
        return shlex.join(["--images", f"{name}={storage.codec}"])
    options = ["--compression", f"{name}={storage.codec}", "--chunks", f"{name}={storage.chunk[0]}"]
    if chosen.codec and not chosen.codec.is_compressor:  # A picture codec gives way to no compressor by itself.
        options += ["--images", f"{name}={LOSSLESS}"]
    return shlex.join(options)


def _note(result: Measurements, column: _LosslessColumn, goal: str, verdict: Verdict, *, was_changed: bool) -> None:
    chosen = verdict.chosen
    is_change = was_changed or chosen.storage != column.present
    result.choices.append(LayoutChoice(column.name, goal, chosen.storage, is_change))
    stored_bytes = column.sizes.total()
    result.columns.append(verdict.describe(column.name, goal, stored_bytes))
    forgone = verdict.forgone(stored_bytes)
    if forgone:
        result.warnings.append(
            f"{column.name!r} {forgone}, but rollmill's first release could then no longer open the corpus. "
            f"If that is fine, optimize once with {_options_for(column.name, verdict.smallest.storage, chosen.storage)}"
        )
