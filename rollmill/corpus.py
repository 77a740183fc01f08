"""Reading a corpus: a facade over the layers below."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeVar, overload

import numpy as np
import pyarrow as pa

from .dataset import Dataset
from .operators.corpus.files.disk_cache import DEFAULT_SIZE, DiskCache
from .operators.corpus.reading.episode import Episode
from .operators.corpus.reading.placements import Placements
from .operators.corpus.reading.selection import Selection
from .operators.errors import ConflictError, NotFoundError
from .operators.model.columns import Array
from .operators.options import ColumnPatterns, Place, StorageOptions, listed
from .operators.query.conditions import refreshed, select
from .operators.training import fitting, splits
from .operators.training.dataset import SampleDataset, Transform
from .operators.training.normalizer import Normalizer
from .operators.training.pairs import Pairs
from .operators.training.sampling.hindsight import Hindsight
from .operators.training.sampling.transitions import LastStep, Transitions
from .operators.training.sampling.windows import Windows
from .operators.training.statistics import QUANTILES, Statistics, numeric_types
from .operators.training.steps import Steps
from .pipelines.options.shared import RunOptions

if TYPE_CHECKING:
    from .pipelines.ray_data import RayDataset

T = TypeVar("T")


def open(
    url: Place,
    version: int | str | None = None,
    storage_options: StorageOptions | None = None,
    *,
    cache: Place | None = None,
    cache_size: int | str = DEFAULT_SIZE,
) -> Corpus:
    """Open one snapshot of a corpus: the newest, or the one that `version` or `URL@VERSION` names.

    `cache` is a local folder that keeps up to `cache_size` of what is read. Processes and corpora may share one.
    """
    disk_cache = None
    if cache is not None:
        disk_cache = DiskCache.at(cache, cache_size)
    return Corpus(Selection.open(url, version, storage_options, disk_cache))


def _reusable(names: ColumnPatterns) -> ColumnPatterns:
    """Names in a form that can be pickled and read again, which a generator or a dict's keys are not."""
    if names is None:
        return None
    return listed(names)


class Corpus:
    """Episodes of one snapshot. It is read-only, never changes, and can be pickled."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    def __repr__(self) -> str:
        return f"<Corpus {self.url}@{self.version}: {len(self):,} episodes>"

    def _repr_html_(self) -> str:
        from .notebook import corpus_html

        return corpus_html(self._selection)

    @property
    def url(self) -> str:
        return str(self._selection.index.store.root)

    @property
    def version(self) -> int:
        return self._selection.index.snapshot.version

    @property
    def datasets(self) -> dict[str, Dataset]:
        """The datasets by name, in order. A view has those of its episodes."""
        index = self._selection.index
        ids = set(index.datasets)
        if not self._selection.is_whole:
            ids = set(np.unique(self._selection.column("dataset")).tolist())
        return {entry.name: Dataset(index, entry) for id, entry in index.datasets.items() if id in ids}

    @property
    def episodes(self) -> pa.Table:
        """The index, one row per episode."""
        return self._selection.table()

    @cached_property
    def steps(self) -> Steps:
        """The steps of all episodes end to end: `steps[index]`, `steps.read(column, index)` and `len(steps)`."""
        return Steps(self._selection)

    @cached_property
    def pairs(self) -> Pairs:
        """The preference pairs, as a map-style dataset. A view has those with both sides in it."""
        return Pairs(self._selection)

    def select(self, where: str) -> Corpus:
        """The episodes that meet a SQL condition over the columns of `episodes`, with any subquery of `steps`."""
        return Corpus(select(self._selection, where))

    def refresh(self) -> Corpus:
        """The newest snapshot, with the same `select` conditions. It shares what this one has cached and loaded."""
        return Corpus(refreshed(self._selection))

    def sql(self, query: str) -> pa.Table:
        """Run DuckDB SQL over the tables `episodes` and `steps`, which hold these episodes only."""
        from .pipelines.query import run_sql

        return run_sql(self._selection, query)

    def windows(
        self,
        horizon: int,
        pad_before: int = 0,
        pad_after: int = 0,
        *,
        columns: ColumnPatterns = None,
        first: Mapping[str, int] | None = None,
        stride: int = 1,
        mask: str | None = "mask",
        normalizer: Normalizer | None = None,
        channels_first: bool = False,
        transform: Transform | None = None,
        offsets: Mapping[str, Sequence[int]] | None = None,
        fields: ColumnPatterns = None,
        batch_transform: Transform | None = None,
    ) -> SampleDataset:
        """Runs of `horizon` steps, each inside one episode, as a map-style dataset.

        Args:
            pad_before: With `pad_after`, how far a window may reach past its episode, whose edge rows then repeat.
            columns: Names, groups or globs. By default, the actions and the numeric columns that the episodes share.
            first: By column, how many of a window's first rows to read and give back.
            mask: The key that tells real rows (True) from padding. None leaves it out.
            channels_first: Give pictures as float32 channel × height × width. 8-bit ones are divided by 255.
            transform: A function of one sample, applied last.
            offsets: By column, the rows to give, counted from the window's start. They may reach the final observation.
            fields: What to add of each sample's episode: instruction, dataset, id, step, metadata or metadata/KEY.
            batch_transform: A function of a whole batch, applied before `transform`.
        """
        columns, fields = _reusable(columns), _reusable(fields)
        make = partial(
            Windows,
            horizon=horizon,
            pad_before=pad_before,
            pad_after=pad_after,
            stride=stride,
            columns=columns,
            first=first,
            mask=mask,
            offsets=offsets,
            fields=fields,
        )
        return SampleDataset(self._selection, refreshed, make, normalizer, channels_first, transform, batch_transform)

    def transitions(
        self,
        columns: ColumnPatterns = None,
        *,
        last_step: LastStep = "terminal",
        normalizer: Normalizer | None = None,
        channels_first: bool = False,
        transform: Transform | None = None,
        n_step: int | None = None,
        gamma: float = 0.99,
        returns_to_go: bool = False,
        hindsight: Hindsight | None = None,
        fields: ColumnPatterns = None,
        batch_transform: Transform | None = None,
    ) -> SampleDataset:
        """Steps with their `next_observation`, as a map-style dataset. None bridges two episodes.

        Where an episode's final observation was not recorded, `last_step` keeps its last step always (`keep`), never
        (`drop`), or if it terminated. That step's `has_next` is False, and its own observation stands in.

        Args:
            n_step: Span k steps: this many, or those that are left. `reward` is then their discounted sum, `discount`
                is `gamma` to the k, and the next observation and the end flags are those after the k-th.
            returns_to_go: Add `return_to_go`, the discounted sum of the rewards from the step to the episode's end.
            hindsight: Goals from later in the episode.
        """
        columns, fields = _reusable(columns), _reusable(fields)
        make = partial(
            Transitions,
            columns=columns,
            last_step=last_step,
            n_step=n_step,
            gamma=gamma,
            returns_to_go=returns_to_go,
            hindsight=hindsight,
            fields=fields,
        )
        return SampleDataset(self._selection, refreshed, make, normalizer, channels_first, transform, batch_transform)

    def load(self, columns: ColumnPatterns = None) -> Corpus:
        """Hold these episodes' columns in memory, still encoded, for this corpus and all its views. Returns it."""
        Placements(self._selection).load(columns)
        return self

    def split(
        self,
        validation: float,
        seed: int = 0,
        *,
        max_train: int | None = None,
        by: Literal["position", "id"] = "position",
    ) -> tuple[Corpus, Corpus]:
        """Training and validation episodes, `validation` being the share of the latter.

        With `by="id"` an episode's side follows from its id, so it stays there as the corpus grows.
        """
        train, held_out = splits.split(self._selection, validation, seed, max_train, by)
        return Corpus(train), Corpus(held_out)

    @property
    def splits(self) -> dict[str, Corpus]:
        """The splits that the sources came with, by name."""
        return {name: Corpus(selection) for name, selection in splits.named_splits(self._selection).items()}

    def stats(
        self,
        columns: ColumnPatterns = None,
        *,
        quantiles: Sequence[float] = QUANTILES,
        address: str | None = None,
        workers: int | None = None,
    ) -> dict[str, Statistics]:
        """Statistics over every stored row of some columns; by default, of the numeric ones that the episodes share."""
        from .pipelines.stats import statistics_of

        placements = Placements.with_steps(self._selection)
        return statistics_of(
            placements, RunOptions(workers=workers, address=address), numeric_types(placements, columns), quantiles
        )

    def normalizer(
        self,
        modes: fitting.Modes = "range",
        *,
        constant_below: float = fitting.CONSTANT_BELOW,
        address: str | None = None,
        workers: int | None = None,
    ) -> Normalizer:
        """Fit a normalizer, with one mode for the observations and actions, or a mode for each column pattern.

        The modes are identity, range, max_abs, gaussian, quantile, absolute_action and image. An element that varies
        by less than `constant_below` is only shifted.
        """
        from .pipelines.stats import statistics_of

        placements = Placements.with_steps(self._selection)
        statistics = partial(statistics_of, placements, RunOptions(workers=workers, address=address))
        return fitting.fit(placements, modes, constant_below, statistics)

    def map(
        self,
        function: Callable[[Episode], T],
        *,
        address: str | None = None,
        workers: int | None = None,
        progress: bool = True,
    ) -> list[T]:
        """A function's result for each episode, in order. It runs on Ray, and may run twice if a worker dies."""
        from .pipelines.map import map_episodes

        return map_episodes(self._selection, function, RunOptions(workers=workers, address=address, progress=progress))

    def to_ray(self, columns: ColumnPatterns = None, *, address: str | None = None) -> RayDataset:
        """The steps as a Ray Data dataset, with `_episode` and `_step` beside the columns."""
        from .pipelines.ray_data import to_ray

        return to_ray(self._selection, columns, RunOptions(address=address))

    def __len__(self) -> int:
        return len(self._selection)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._selection)

    def __contains__(self, id: str) -> bool:
        try:
            self._selection.find(id)
        except NotFoundError:
            return False
        except ConflictError:  # Two episodes have it.
            return True
        return True

    @overload
    def __getitem__(self, which: slice | Sequence[int] | list[str] | Array) -> Corpus: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, which: SupportsIndex | str) -> Episode: ...
    def __getitem__(self, which: Any) -> Corpus | Episode:
        """An episode by place or id; or a view by slice, mask, or list of places or ids."""
        if isinstance(which, str):
            return self._selection.find(which)
        if isinstance(which, slice):
            return Corpus(self._selection.take(which))
        if np.ndim(which) == 0:
            return self._selection.episode(operator.index(which))
        if not len(which):
            return Corpus(self._selection.take(np.empty(0, int)))
        places = np.asarray(which)
        if places.dtype.kind in "UO":
            places = self._selection.places_of(np.array(which, object).tolist())  # Text arrays drop final NULs.
        return Corpus(self._selection.take(places))
