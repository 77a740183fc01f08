"""Adding episodes from anywhere to a corpus."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from .. import shutdown
from ..corpus.commits.chain import Chain
from ..corpus.commits.draft import Draft
from ..corpus.commits.ids import refuse_taken
from ..corpus.index import history
from ..corpus.index.datasets import DatasetEntry, DatasetRecord, check_dataset_name
from ..corpus.shards.layout import Layout
from ..corpus.writing.append import append
from ..corpus.writing.batch import Batch, BatchWriter
from ..corpus.writing.checks import Checks, parse_schema
from ..corpus.writing.joining import Keys, WritingOptions, join_dataset
from ..errors import ConflictError, EpisodeError, ExpiredError, StorageError, UsageError, reworded
from ..model.columns import Array
from ..model.episode import EpisodeData, count_steps, flatten
from ..model.episode_table import EpisodeTable
from ..options import Place, Time, listed, method_takes
from ..units import counted, parse_duration

if TYPE_CHECKING:
    from gymnasium.vector import AutoresetMode

    from .rollouts import RolloutWriter


class _EpisodesLost(StorageError):
    """A failure that a later, successful flush does not make good."""


def _to_add_again(keys: Sequence[str]) -> str:
    return f"{counted(len(keys), 'episode')}, from {keys[0]!r} on, must be added again."


def _episode(
    key: str | int,
    columns: Mapping[str, Any],
    seed: int | None,
    instruction: str | None,
    metadata: Mapping[str, Any] | None,
    success: bool | None,
    splits: Sequence[str] | None,
) -> EpisodeData:
    """An episode from the arguments of `Writer.add`."""
    flat = None
    if isinstance(columns, Mapping):
        flat = flatten(columns)
    if not flat:
        raise EpisodeError("Expected a dict of columns, such as {'observation': ..., 'action': ...}.")
    if not isinstance(metadata, Mapping | None):
        raise EpisodeError(f"Metadata must be a dict; found {metadata!r:.80}.")
    if success is not None:
        if np.ndim(success):
            raise EpisodeError("Expected one value for `success`. Give one per step as 'info/success'.")
        success = bool(success)
    if splits is not None:
        splits = tuple(map(str, listed(splits)))
    return EpisodeData(
        str(key), flat, count_steps(flat), seed, instruction, dict(metadata or {}), success=success, splits=splits
    )


class WriterOptions(WritingOptions):
    url: Place
    name: str = "default"
    _: KW_ONLY
    schema: Mapping[str, Any] | None = None
    allow_nan: bool = True
    require_end: bool = False
    commit_interval: Time = 30


class Writer:
    """Adds episodes to one dataset of a corpus, which is created if need be. Several may write at once.

    Episodes are committed every `commit_interval`, whenever a shard is full, and by `flush` and `close`.

    Args:
        metadata: Describes the dataset.
        images: `lossless`, `jpeg[:Q]`, `jpeg2000[:LEVEL]` or `video[:CODEC[:CRF]]`, or a dict of those by column.
        roles: `colour`, `depth` or `mask` by column, as `{"observation/range": "depth"}`. The dataset keeps them.
        schema: Exactly the columns that each episode must have, as `{"action": ("float32", (7,))}`.
        allow_nan: If false, an episode with a NaN is refused.
        require_end: If true, an episode must end with `terminated` or `truncated`.
        row_group_size: The most rows in a Parquet row group.
    """

    @method_takes(WriterOptions)
    def __init__(self, options: WriterOptions) -> None:
        self.name = check_dataset_name(options.name)
        self._metadata = options.dataset_metadata()
        expected = None
        if options.schema is not None:
            expected = parse_schema(options.schema)
        self._checks = Checks(expected, options.allow_nan, options.require_end)
        self._interval = parse_duration(options.commit_interval)
        Layout().updated(options)  # Wrong options must not leave a corpus behind.
        self._chain = Chain(history.store_for_writing(options.url, options.storage_options), create=True)
        layout = Layout.of(self._chain.snapshot).updated(options)
        self._dataset = self._chain.index.dataset_named(self.name)
        record = DatasetRecord()
        if self._dataset:
            record = self._dataset.record(self._chain.store)
        self._layout, self._shapes = layout.for_dataset(record.metadata, self._metadata), record.shapes
        self._batch = BatchWriter(self._chain.store, self._layout, record.shapes)
        self._rollouts: RolloutWriter | None = None
        self._stored: list[Batch] = []
        self._pending: dict[str, None] = {}  # Keys not yet committed, in order.
        self._arrivals = 0
        self._joined = False
        self._keys = Keys()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._failure: Exception | None = None
        self._owner = os.getpid()
        if self._interval:
            threading.Thread(target=self._commit_regularly, name="rollmill-commit", daemon=True).start()
        shutdown.close_at_exit(self.close)

    def add(
        self,
        columns: Mapping[str, Any],
        *,
        key: str | int | None = None,
        seed: int | None = None,
        instruction: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        success: bool | None = None,
        splits: Sequence[str] | None = None,
    ) -> bool:
        """Add a copy of one episode, from flat or nested columns. A known key is skipped, and returns False."""
        with self._lock:
            self._check_open()
            if key is None:
                which, key = "An episode", self._keys.next()
            elif self._is_known(str(key)):
                return False
            else:
                which = f"Episode {key!r}"
                if "/" in f"{self.name}{key}":
                    self._refuse_taken(str(key))
            try:
                episode = _episode(key, columns, seed, instruction, metadata, success, splits)
                self._checks.apply(episode)
                self._arrivals += 1
                self._batch.add(episode, self._arrivals)
            except EpisodeError as error:
                raise EpisodeError(f"{which} was not added to {self.name!r}: {error}") from error
            except StorageError as error:
                raise self._after_storage_failure(error) from error
            self._pending[episode.key] = None
            if self._batch.has_full_shard or not self._interval:
                self.flush()
            return True

    def add_steps(
        self, columns: Mapping[str, Any], *, autoreset_mode: AutoresetMode | str, instruction: str | None = None
    ) -> None:
        """Add a copy of T steps of N environments, as arrays of shape [T, N, ...] with `terminated` or `truncated`.

        Episodes go on from one call to the next. `autoreset_mode` says what the row after an end flag is: the next
        episode's first step (`SameStep`), or the last observation and an action that was ignored (`NextStep`).
        """
        from .rollouts import RolloutWriter  # It imports Gymnasium, which other uses of a writer need not wait for.

        with self._lock:
            self._check_open()
            if self._rollouts is None:
                self._rollouts = RolloutWriter(
                    self._layout, self._checks, self._shapes, self._name_all, self._add_table
                )
            try:
                self._rollouts.add(columns, autoreset_mode, instruction)
            except EpisodeError as error:
                raise EpisodeError(f"Steps were not added to {self.name!r}: {error}") from error
            if self._batch.has_full_shard or not self._interval:
                self.flush()

    def _name_all(self, episodes: Array) -> tuple[pa.Array, Array]:
        first, self._arrivals = self._arrivals + 1, self._arrivals + len(episodes)
        return self._keys.for_episodes(episodes)[0], np.arange(first, self._arrivals + 1)

    def _add_table(self, table: EpisodeTable) -> None:
        self._pending |= dict.fromkeys(table.labels["key"].to_pylist())
        try:
            self._batch.add_table(table)
        except StorageError as error:
            raise self._after_storage_failure(error) from error

    def _refuse_taken(self, key: str) -> None:
        try:
            refuse_taken(self._chain.index, self.name, key)
        except (ConflictError, ExpiredError):  # That snapshot may be out of date.
            refuse_taken(self._chain.refresh(), self.name, key)

    def _is_known(self, key: str) -> bool:
        if key in self._pending or not self._dataset:
            return key in self._pending
        try:
            return self._chain.index.is_settled(self._dataset.id, key)
        except ExpiredError:
            return self._chain.refresh().is_settled(self._dataset.id, key)

    def flush(self) -> None:
        """Commit now. After a failure of the store, it can be called again."""
        with self._lock:
            if self._rollouts:
                self._rollouts.store_ended()
            if self._pending or (self._metadata and not self._joined):
                try:
                    self._stored.append(self._batch.finish())
                except StorageError as error:
                    raise self._after_storage_failure(error) from error
                lost = self._forget_lost()
                if lost:  # Ctrl-C, say, took their shard while it was being sealed.
                    self._failure = _EpisodesLost(f"A write to {self.name!r} was cut short. {_to_add_again(lost)}")
                try:
                    self._dataset = self._chain.commit("write", self._append)
                except ExpiredError as error:
                    lost, self._stored, self._pending = list(self._pending), [], {}
                    raise ExpiredError(f"{error} {_to_add_again(lost)}") from error
                self._joined = True
                self._stored, self._pending = [], {}
            failure, self._failure = self._failure, None
            if isinstance(failure, _EpisodesLost | ExpiredError):
                raise failure

    def _append(self, draft: Draft) -> DatasetEntry:
        if self._joined and self._dataset:
            dataset = self._dataset
        else:
            dataset = join_dataset(draft, self.name, self._metadata, self._stored[-1].shapes)
        append(draft, dataset, self._stored, at_end=True)
        return dataset

    def _forget_lost(self) -> list[str]:
        """The pending keys whose shard a failure has taken, which can then be added again."""
        kept = dict.fromkeys(
            [*(k for batch in self._stored for k in batch.rows["key"].to_pylist()), *self._batch.keys()]
        )
        lost = [key for key in self._pending if key not in kept]
        self._pending = kept
        return lost

    def _after_storage_failure(self, error: StorageError) -> StorageError:
        """The error, with what it cost. A full disk can take an unfinished shard with it."""
        lost = self._forget_lost()
        if not lost:
            return reworded(error, f"{error} The episodes added so far are kept for the next flush.")
        return _EpisodesLost(f"{error} {_to_add_again(lost)}", file=error.file, reason=error.reason)

    def _commit_regularly(self) -> None:
        while not self._closed.wait(min(self._interval, threading.TIMEOUT_MAX)):
            with self._lock:
                try:
                    if (self._pending or self._rollouts) and not self._failure:
                        self.flush()
                except Exception as error:
                    self._failure = error

    def _check_open(self) -> None:
        if self._closed.is_set() or os.getpid() != self._owner:
            raise UsageError(f"The writer for {self.name!r} is closed, or belongs to another process. Open a new one.")
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        """Commit what is left. It also runs when the interpreter exits."""
        if os.getpid() != self._owner:
            return
        shutdown.forget(self.close)
        self._closed.set()
        with self._lock:
            if self._rollouts:
                self._rollouts.end()
            self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
