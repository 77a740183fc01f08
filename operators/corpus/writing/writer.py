"""Adding episodes from anywhere to a corpus."""

from __future__ import annotations

import itertools
import os
import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np

from ... import shutdown
from ...errors import ConflictError, EpisodeError, ExpiredError, StorageError, UsageError, reworded
from ...model.episode import EpisodeData, count_steps, flatten
from ...model.json_values import to_plain
from ...model.roles import Roles, merged_metadata
from ...model.schema import Shapes
from ...options import Place, StorageOptions, Time, listed, method_takes
from ...options.layout import ImageOptions, RoleOptions, ShardOptions
from ...units import counted, parse_duration
from ..commits.chain import Chain
from ..commits.draft import Draft
from ..commits.ids import refuse_taken
from ..index import history
from ..index.datasets import DatasetEntry, DatasetRecord, check_dataset_name
from ..shards.layout import Layout
from .append import append
from .batch import Batch, BatchWriter
from .checks import Checks, parse_schema


class _EpisodesLost(StorageError):
    """A failure that a later, successful flush does not make good."""


def _to_add_again(keys: Sequence[str]) -> str:
    return f"{counted(len(keys), 'episode')}, from {keys[0]!r} on, must be added again."


class Keys:
    """Keys for episodes that have none. They sort by time, and no other writer will choose them."""

    def __init__(self) -> None:
        self._writer = secrets.token_hex(4)
        self._time = 0

    def next(self) -> str:
        self._time = max(self._time + 1, time.time_ns() // 1000)
        return f"{self._time:013x}{self._writer}"


def join_dataset(draft: Draft, name: str, metadata: Mapping[str, Any], shapes: Shapes | None = None) -> DatasetEntry:
    """The dataset of that name, with `metadata` added to its own. A new one starts with `shapes`."""
    entry = draft.dataset_named(name)
    if entry:
        record = entry.record(draft.store)
        entry = draft.with_record(entry, replace(record, metadata=merged_metadata(record.metadata, metadata)))
    else:
        entry = draft.claim_dataset(name, DatasetRecord(dict(metadata), shapes=shapes or {}))
    draft.put_datasets([entry])
    return entry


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


class WritingOptions(ImageOptions, RoleOptions, ShardOptions):
    """The options that `Writer` and the recorders share."""

    _: KW_ONLY
    metadata: Mapping[str, Any] | None = None
    storage_options: StorageOptions | None = None

    def dataset_metadata(self) -> dict[str, Any]:
        """`metadata` as plain values, with `roles` among them."""
        if not isinstance(self.metadata, Mapping | None):
            raise UsageError(f"A dataset's metadata must be a dict; found {self.metadata!r:.80}.")
        return merged_metadata(to_plain(self.metadata or {}), Roles.parse(self.roles).as_metadata())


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
        self._batch = BatchWriter(self._chain.store, layout.for_dataset(record.metadata, self._metadata), record.shapes)
        self._stored: list[Batch] = []
        self._pending: dict[str, None] = {}  # Keys not yet committed, in order.
        self._arrivals = itertools.count()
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
                self._batch.add(episode, next(self._arrivals))
            except EpisodeError as error:
                raise EpisodeError(f"{which} was not added to {self.name!r}: {error}") from error
            except StorageError as error:
                raise self._after_storage_failure(error) from error
            self._pending[episode.key] = None
            if self._batch.has_full_shard or not self._interval:
                self.flush()
            return True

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
                    if self._pending and not self._failure:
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
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
