"""What is to be exported, known from the index and the shards' descriptions alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ..corpus.index.provenance import Provenance
from ..corpus.reading.episode import episode_data
from ..corpus.reading.placements import Placements
from ..corpus.reading.selection import Selection
from ..corpus.shards.description import STACK, ColumnStorage
from ..corpus.writing.replacement import unfinished_note
from ..errors import UsageError
from ..model.columns import Array, Column, LazyColumn, as_column
from ..model.episode import EpisodeData
from ..model.patterns import matches
from ..model.roles import DEPTH
from ..model.schema import BYTES, TEXT, ColumnType, common_type, is_under
from ..model.vectors import side_by_side, vector_type
from ..pieces import cut
from ..training.gathering.gatherer import column_blocks
from .instructions import follow_in_dataset, follow_relabel

DESCRIPTIONS = ("seed", "instruction", "success", "splits", "metadata")
_REWARD_STATISTICS = ("rewards_sum", "rewards_mean", "rewards_std", "rewards_min", "rewards_max")
_NOT_CONTENT = ["added_at", "position", "source_version"]
_MOST_AXES = 60  # Of a row. NumPy allows 64, and formats add some.
_BYTES_PER_EPISODE = 500_000  # Opening and writing one costs about as much as this much data.


@dataclass
class Notes:
    """What the target cannot hold, what it needs that the corpus lacks, and what it holds in another form."""

    left_out: dict[str, str] = field(default_factory=dict)
    filled: dict[str, str] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)

    def merge(self, other: Notes) -> None:
        self.left_out |= other.left_out
        self.filled |= other.filled
        self.changed |= other.changed


@dataclass(frozen=True)
class ColumnFacts:
    type: ColumnType | None  # One that holds every episode's values. None if they differ in shape or kind.
    storages: frozenset[ColumnStorage]
    is_everywhere: bool
    has_final_row: bool  # In any episode.
    difference: str  # Who has it as what, if it is not everywhere or has no one type.
    differs_only_by_dataset: bool

    def is_encoded_as(self, *codecs: str) -> bool:
        """Whether all of it is stored with the same one of these codecs, in RGB order."""
        if any(storage.kind == STACK for storage in self.storages):  # Its pictures are not its rows.
            return False
        names = {storage.codec and not storage.codec.bgr and storage.codec.name for storage in self.storages}
        return len(names) == 1 and names <= set(codecs) and {storage.type for storage in self.storages} == {self.type}


class Contents:
    """The episodes with at least one step. It is small enough to send to workers."""

    def __init__(self, selection: Selection, notes: Notes) -> None:
        placements = Placements.with_steps(selection)
        empty = len(selection) - len(placements)
        if empty:
            notes.left_out["episodes without steps"] = f"there are {empty:,}"
        if not len(placements):
            advice = "Add some first."
            if len(selection) < selection.index.total("episodes"):
                advice = "Check --where."
            raise UsageError(f"No episode with steps is selected in {selection.index.store.root}. {advice}")
        self.selection, self.num_steps = placements.selection, placements.num_steps
        self.columns = {name: _facts(placements, name) for name in placements.matching(None)}
        index, rows = selection.index, self.selection.rows()
        unfinished = unfinished_note(index, rows)
        if unfinished:
            notes.changed["settings"] = unfinished
        self.records = {id: index.datasets[id].record(index.store) for id in np.unique(placements.dataset_of).tolist()}
        records = list(self.records.values())
        self._roles = list(placements.roles.values())
        self.formats = {record.settings.get("format") for record in records}  # That the datasets were converted from.
        # What all the datasets agree on.
        self.metadata: dict[str, Any] = {
            key: value
            for key, value in records[0].metadata.items()
            if all(repr(record.metadata.get(key)) == repr(value) for record in records[1:])
        }
        differing = {key for record in records for key in record.metadata} - set(self.metadata)
        totals = {"total_episodes": len(self), "total_steps": int(self.num_steps.sum())}  # As Minari states them.
        if "minari_version" in self.metadata:
            self.metadata |= {key: total for key, total in totals.items() if key in self.metadata}
        if differing:
            notes.left_out["dataset metadata"] = f"the datasets differ in {', '.join(sorted(differing))}"
        if "problem_info" in self.metadata:
            notes.changed |= follow_in_dataset(self.metadata, set(rows["instruction"].unique().to_pylist()))
        self._described = {name for name in DESCRIPTIONS if _any(rows[name])}
        if any(name.endswith(("/success", "/is_success")) for name in self.columns):
            self._described.discard("success")  # It goes with its column.

    def __len__(self) -> int:
        return len(self.num_steps)

    @cached_property
    def digests(self) -> Array:
        """A number for each episode, which changes with its steps, its labels or the shard that holds it."""
        blocks = (rows.drop_columns(_NOT_CONTENT) for rows in self.selection.row_blocks())
        texts = (ascii(row) for rows in blocks for batch in rows.to_batches(4096) for row in batch.to_pylist())
        return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in texts), np.uint64, len(self))

    def is_depth(self, name: str, type: ColumnType) -> bool:
        """Whether any of the datasets has a column as depth."""
        return any(roles.of(name, type) == DEPTH for roles in self._roles)

    def must_stay_exact(self, name: str, type: ColumnType) -> bool:
        """Whether any of the datasets has a column as depth or a mask."""
        return any(roles.must_stay_exact(name, type) for roles in self._roles)

    def under(self, prefix: str) -> list[str]:
        return [name for name in self.columns if is_under(name, prefix)]

    def check_patterns(self, option: str, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            if not any(matches(name, pattern) for name in self.columns):
                raise UsageError(
                    f"The --{option.replace('_', '-')} pattern {pattern!r} matches no column. "
                    f"Patterns go by the corpus's names: {', '.join(self.columns)}."
                )

    def type_of(self, name: str) -> ColumnType:
        """The type of a column that the target cannot do without."""
        facts = self.columns[name]
        if facts.type is None or not facts.is_everywhere:
            advice = f"Select episodes that agree with --where, or convert the corpus with --drop {name} first"
            if facts.differs_only_by_dataset:
                advice = "Export one dataset at a time, with --where \"dataset = '…'\""
            raise UsageError(f"The selected episodes do not share {name!r}: it is {facts.difference}. {advice}.")
        return facts.type

    def arrays(
        self,
        notes: Notes,
        *,
        text: bool = False,
        shared: bool = True,
        long_floats: bool = False,
        most_axes: int = _MOST_AXES,
    ) -> dict[str, ColumnType]:
        """The columns that fit in arrays of real numbers. The others are noted as left out.

        Args:
            text: Arrays of text fit too.
            shared: Only columns that every episode has fit.
            long_floats: Floats of more than 64 bits fit.
            most_axes: That a row may have.
        """
        types = {}
        for name, facts in self.columns.items():
            type = facts.type
            if is_under(name, "observation") or is_under(name, "action"):
                type = self.type_of(name)
            if type is None or (shared and not facts.is_everywhere):
                notes.left_out[name] = f"it is {facts.difference}"
            elif type.shape is None or not (type.is_numeric or (text and type.dtype == TEXT)):
                notes.left_out[name] = f"the format has no place for {type}"
            elif len(type.shape) > most_axes:
                notes.left_out[name] = f"its rows have {len(type.shape)} axes, and the format takes {most_axes}"
            elif type.is_numeric and type.numpy_dtype.itemsize > 8 and not long_floats:
                notes.left_out[name] = (
                    f"the format has no place for {type}. To keep it, convert the corpus with --cast {name}=float64"
                )
            else:
                types[name] = type
        return types

    def lacking(self, top: str, format: str, notes: Notes) -> UsageError:
        """The refusal of a format that needs an observation or an action, and has none that fits."""
        names = self.under(top)
        if not names:
            return UsageError(f"{format} needs an {top}, and these episodes have none. Choose another format.")
        return UsageError(f"{format} needs an {top}, and cannot take {names[0]!r}: {notes.left_out[names[0]]}.")

    def note_left_out(self, notes: Notes, *fields: str) -> None:
        for name in self._described.intersection(fields):
            notes.left_out[f"episode {name}"] = "the format has no place for it"

    def note_final_rows(self, notes: Notes, names: Iterable[str]) -> None:
        longer = [name for name in names if self.columns[name].has_final_row]
        if longer:
            notes.left_out["the row after the last action"] = f"of {', '.join(longer)}"

    def blocks(self, name: str) -> Iterator[Array]:
        """Every row of a column that all episodes have."""
        return column_blocks(Placements(self.selection), name, self.type_of(name))

    def episodes(self, places: range, notes: Notes | None = None) -> Iterator[tuple[int, EpisodeData]]:
        """Episodes with their places. A relabelled one has its instruction wherever it had the former."""
        chosen = self.selection.take(slice(places.start, places.stop))
        rows = chosen.rows().drop_columns("added_at").to_pylist()
        for place, episode, row in zip(places, map(episode_data, chosen), rows, strict=True):
            changed = follow_relabel(episode, self.records[row["dataset"]], Provenance.of(row))
            if "minari_version" in self.records[row["dataset"]].metadata:
                changed |= _recount_episode(episode)
            if notes:
                notes.changed |= changed
            yield place, episode

    def cut(self, bytes_per_step: float, piece_bytes: int) -> list[range]:
        """Runs of adjacent episodes of about `piece_bytes`."""
        return cut(self.num_steps * bytes_per_step + _BYTES_PER_EPISODE, piece_bytes)


def _recount_episode(episode: EpisodeData) -> dict[str, str]:
    """Make what Minari counted of an episode agree with the steps that are left. Returns a note if it did not."""
    if episode.metadata.get("total_steps", episode.num_steps) == episode.num_steps:
        return {}
    kept = {key: value for key, value in episode.metadata.items() if key not in _REWARD_STATISTICS}
    episode.metadata = kept | {"total_steps": episode.num_steps}
    return {"episode metadata": "shortened episodes have their own total_steps, and no statistics of their rewards"}


def _any(values: pa.ChunkedArray) -> bool:
    return bool(values.null_count < len(values))


def _facts(placements: Placements, name: str) -> ColumnFacts:
    lengths = placements.lengths(name)
    has = lengths >= 0
    storages = _storages(placements, name, has)
    type, is_everywhere = _common_type(storages), bool(has.all())
    difference, differs_only_by_dataset = "", False
    if not (is_everywhere and type):
        difference = placements.difference(name)
        datasets = (placements.dataset_of == id for id in np.unique(placements.dataset_of[has]))
        differs_only_by_dataset = all(
            has[members].all() and _common_type(_storages(placements, name, members)) for members in datasets
        )
    has_final_row = bool((lengths > placements.num_steps).any())
    return ColumnFacts(type, storages, is_everywhere, has_final_row, difference, differs_only_by_dataset)


def _storages(placements: Placements, name: str, chosen: Array) -> frozenset[ColumnStorage]:
    slots = placements.locate(name)
    shards = np.unique(slots.shard_of[chosen]).tolist()
    return frozenset(slots.shards[shard].columns[name].storage for shard in shards)


def _common_type(storages: Iterable[ColumnStorage]) -> ColumnType | None:
    types = {storage.type for storage in storages}
    if len(types) > 1 and not all(type.is_numeric for type in types):
        return None
    return common_type(types)


def dense(episode: EpisodeData, name: str, notes: Notes, type: ColumnType | None = None) -> Column:
    """A column without gaps, as `type` if one is given. Encoded columns that need no change stay encoded."""
    column = as_column(episode.columns[name])
    wanted = type or column.type
    if wanted == column.type and not column.gaps:
        return column
    if wanted != column.type:
        notes.changed[name] = f"its dtype differs between episodes, so all are {wanted.dtype}"

    def read(start: int, stop: int) -> Array:
        values = np.asanyarray(column.read(start, stop))
        if np.ma.is_masked(values):
            notes.filled[name] = "its gaps are zero or empty"
        blank: Any = {TEXT: "", BYTES: b""}.get(wanted.dtype, 0)
        return np.asarray(np.ma.filled(values, blank), wanted.numpy_dtype)

    return LazyColumn(wanted, len(column), read)


def cast_hint(name: str, type: ColumnType) -> str:
    """For a colour picture that image codecs do not take because of its dtype alone."""
    is_colour = type.dtype != "uint8" and (type.shape or ())[2:] == (3,)
    if not is_colour:
        return ""
    return f". To change that, convert the corpus with --cast {name}=uint8"


def joined_type(types: Sequence[ColumnType]) -> ColumnType:
    """The type of what `joined` gives."""
    if len(types) == 1:
        return types[0]
    return vector_type(types)


def joined(columns: Sequence[Column]) -> Column:
    """One column as it is, or several side by side."""
    if len(columns) == 1:
        return columns[0]
    return side_by_side(columns)


def unique_names(names: dict[str, str], taken: Iterable[str] = ()) -> dict[str, str]:
    """The target's name for each column, with `_` added where flattening made two alike."""
    used = set(taken)
    unique: dict[str, str] = {}
    for column, name in names.items():
        while name in used:
            name += "_"
        used.add(unique.setdefault(column, name))
    return unique
