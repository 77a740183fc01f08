"""One episode of a corpus."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from ...display import video
from ...errors import CorpusError, EpisodeError, NotFoundError, UsageError, reworded
from ...model.columns import Column
from ...model.episode import EpisodeData, nest
from ...model.roles import Roles
from ...model.schema import is_under
from ...model.step_runs import parent_key
from ...options import Place, StorageOptions, listed
from ...storage import Location
from ..index.index import Index
from ..index.provenance import Provenance
from .locator import column_lengths, large_metadata, locate


class Episode:
    """An episode's index entry, and its columns, which are read on demand."""

    def __init__(self, index: Index, row: dict[str, Any]) -> None:
        self._index = index
        self._row = row
        self.dataset: str = index.datasets[row["dataset"]].name
        self.key: str = row["key"]
        self.id = f"{self.dataset}/{self.key}"
        self.num_steps: int = row["num_steps"]
        self.seed: int | None = row["seed"]
        self.instruction: str | None = row["instruction"]
        self.total_reward: float | None = row["total_reward"]
        self.success: bool | None = row["success"]
        self.complete: bool | None = row["complete"]
        self.splits: list[str] | None = row["splits"]

    @property
    def parent(self) -> str | None:
        """The id of the episode that this one is a piece of, if it is one."""
        key = parent_key(self.key)
        if key is None:
            return None
        return f"{self.dataset}/{key}"

    def __repr__(self) -> str:
        return f"<Episode {self.id!r}: {self.num_steps} steps>"

    def _repr_html_(self) -> str:
        from ...display.notebook import episode_html

        return episode_html(self.id, episode_data(self), self.total_reward, episode_roles(self))

    @property
    def _dataset_metadata(self) -> dict[str, Any]:
        return self._index.datasets[self._row["dataset"]].record(self._index.store).metadata

    @cached_property
    def _lengths(self) -> dict[str, int]:
        return column_lengths(self._index, self._row)

    @property
    def metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = json.loads(self._row["metadata"] or "{}")
        keys = self._row["shard_metadata"]
        if keys:
            large = large_metadata(self._index, self._row)
            metadata |= {key: large[key] for key in keys}
        return metadata

    def keys(self) -> list[str]:
        """The names of the leaf columns."""
        return list(self._lengths)

    def __iter__(self) -> Iterator[str]:
        return iter(self._lengths)

    def __contains__(self, name: str) -> bool:
        return any(is_under(column, name) for column in self._lengths)

    def __getitem__(self, name: str) -> Any:
        return self.read(name)

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> Any:
        """Rows `start:stop` of a column as NumPy, as a slice would give them. A prefix gives a dict or tuple."""
        if not isinstance(name, str):
            raise UsageError(
                f"Expected a column's name, found {name!r:.80}. For some rows, use read(name, start, stop)."
            )
        if name not in self._lengths and name in self:
            below = [column for column in self._lengths if is_under(column, name)]
            return nest({column[len(name) + 1 :]: self.read(column, start, stop) for column in below})
        column = self._column(name)
        first, end, _ = slice(start, stop).indices(len(column))
        try:
            return column.read(first, max(first, end))
        except (EpisodeError, CorpusError) as error:
            where = f"{self._index.store.root}, episode {self.id!r}, column {name!r}"
            raise reworded(error, f"{where}: {error}") from error

    def save_video(
        self,
        path: Place,
        cameras: str | Iterable[str] | None = None,
        *,
        fps: float | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write an MP4 of these cameras, or of all, side by side and with depth in colour, at the dataset's rate."""
        if fps is None:
            fps = video.frame_rate(self._dataset_metadata)
        target = Location.parse(path, storage_options)
        video.save_video(episode_data(self), target, listed(cameras), fps, episode_roles(self))

    def _column(self, name: str) -> Column:
        if name not in self._lengths:
            hint = f"It has {', '.join(self._lengths) or 'none'}."
            near = difflib.get_close_matches(name, self._lengths, 1)
            if near:
                hint = f"Did you mean {near[0]!r}?"
            raise NotFoundError(f"Episode {self.id!r} has no column {name!r}. {hint}")
        reader, slot = locate(self._index, self._row, name)
        return reader.column(slot, name)


def episode_roles(episode: Episode) -> Roles:
    return Roles.in_metadata(episode._dataset_metadata)


def as_converted(episode: Episode) -> EpisodeData:
    """A stored episode without the columns that annotations added, which no source gives."""
    return episode_data(episode).without(Provenance.of(episode._row).added_columns)


def episode_data(episode: Episode) -> EpisodeData:
    """A stored episode as input for a writer. Its columns are lazy, and encoded ones stay so."""
    return EpisodeData(
        episode.key,
        {name: episode._column(name) for name in episode},
        episode.num_steps,
        episode.seed,
        episode.instruction,
        episode.metadata,
        episode.success,
        episode.complete,
        None if episode.splits is None else tuple(episode.splits),
    )
