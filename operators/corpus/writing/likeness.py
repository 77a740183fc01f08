"""How an episode that was read again compares with the stored one, apart from the labels that it was given."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from ...errors import CorpusError, EpisodeError, ExpiredError, MissingFileError
from ...model.columns import as_column
from ...model.episode import EpisodeData
from ...model.schema import shapes_of
from ...model.step_runs import StepRuns, take_steps
from ...storage import Location
from ...storage.scratch import ScratchFolder
from ..comparing.exact import column_difference, episode_differences
from ..files.store import CorpusFiles
from ..index.index import Index
from ..index.provenance import Provenance, Row
from ..reading.episode import Episode, as_converted
from ..shards.layout import Layout
from ..shards.reader import ShardReader
from .batch import BatchWriter

_UNREADABLE = (CorpusError, EpisodeError, ExpiredError, MissingFileError)


class Likeness(Enum):
    """How a second read compares with the stored episode."""

    SAME = auto()
    LESS = auto()  # It lacks columns, or is only the beginning.
    DIFFERENT = auto()


def has_same_summary(row: Row, episode: EpisodeData) -> bool:
    """The evidence that is left where values cannot be compared, as for a deleted episode."""
    if (row["num_steps"], row["seed"]) != (episode.num_steps, episode.seed):
        return False
    before, now = row["total_reward"], episode.total_reward()
    if before is None or now is None:
        return before is now
    return bool(np.isclose(before, now, equal_nan=True))  # A cast may have rounded the rewards.


def has_fewer_cameras(index: Index, row: Row, episode: EpisodeData) -> bool:
    """Whether the episode has fewer columns of pictures than the stored one, whatever either calls them."""
    try:
        return _count_cameras(episode) < _count_cameras(as_converted(Episode(index, dict(row))))
    except _UNREADABLE:
        return False


def _count_cameras(episode: EpisodeData) -> int:
    return sum(as_column(column).type.is_picture for column in episode.columns.values())


def likeness(index: Index, row: Row, episode: EpisodeData, layout: Layout) -> Likeness:
    try:
        return _likeness(as_converted(Episode(index, dict(row))), Provenance.of(row), episode, layout)
    except _UNREADABLE:
        return Likeness.DIFFERENT  # A damaged shard is worth replacing, and a damaged source fails when it is copied.


def trimmed_like(original: EpisodeData, stored: EpisodeData, provenance: Provenance) -> EpisodeData | None:
    """What the trims of a stored episode make of its original. None if that has another length than they began with."""
    if original.num_steps != provenance.first[0]:
        return None
    trimmed = take_steps(original, StepRuns.of(provenance.kept))
    return replace(trimmed, key=stored.key, complete=stored.complete)


def apart_from_labels(original: EpisodeData, stored: EpisodeData, edits: Provenance) -> tuple[EpisodeData, EpisodeData]:
    """Both, made alike in what was set by hand."""
    original = replace(original, **{name: getattr(stored, name) for name in edits.labels})
    return without_metadata(original, edits.metadata), without_metadata(stored, edits.metadata)


def _likeness(stored: EpisodeData, provenance: Provenance, episode: EpisodeData, layout: Layout) -> Likeness:
    if stored.columns.keys() > episode.columns.keys():
        return Likeness.LESS
    if provenance.kept:
        trimmed = trimmed_like(episode, stored, provenance)
        if trimmed is None:
            return Likeness.DIFFERENT
        episode = trimmed
    lossy = _to_encode_lossily(episode, layout)
    if episode.num_steps < stored.num_steps and _is_beginning(episode.without(lossy), stored):
        return Likeness.LESS
    episode, stored = apart_from_labels(episode, stored, provenance)
    if episode_differences(episode.without(lossy), stored.without(lossy)):
        return Likeness.DIFFERENT
    if lossy and not _encodes_to(stored, episode, lossy, layout):
        return Likeness.DIFFERENT
    return Likeness.SAME


def _to_encode_lossily(episode: EpisodeData, layout: Layout) -> set[str]:
    names = set()
    for name, column in episode.columns.items():
        codec = layout.storage_for(name, as_column(column)).codec
        if codec and codec.is_lossy and codec != as_column(column).codec:
            names.add(name)
    return names


def without_metadata(episode: EpisodeData, keys: Container[str]) -> EpisodeData:
    return replace(episode, metadata={key: value for key, value in episode.metadata.items() if key not in keys})


def _is_beginning(episode: EpisodeData, stored: EpisodeData) -> bool:
    columns = {name: as_column(column) for name, column in episode.columns.items()}
    names = shapes_of({name: column.type for name, column in columns.items()}).keys()  # Observations and actions.
    steps = episode.num_steps
    return names <= stored.columns.keys() and not any(
        column_difference(columns[name].slice(0, steps), as_column(stored.columns[name]).slice(0, steps))
        for name in names
    )


def _encodes_to(stored: EpisodeData, episode: EpisodeData, names: set[str], layout: Layout) -> bool:
    """Lossy columns can be compared only once encoded, which is done on this machine's disk."""
    if not names <= stored.columns.keys():
        return False
    scratch = ScratchFolder()
    try:
        store = CorpusFiles(Location.parse(scratch.path))
        with BatchWriter(store, layout) as writer:
            writer.add(episode.without(episode.columns.keys() - names), 0)
            (shard,) = writer.finish().shards
        reader = ShardReader.of(store, shard)
        return not any(column_difference(reader.column(0, name), as_column(stored.columns[name])) for name in names)
    finally:
        scratch.remove()
