"""What `Writer` and the recorders share, as they add to a dataset that others may add to as well."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import UsageError
from ...model.columns import Array
from ...model.json_values import to_plain
from ...model.roles import Roles, merged_metadata
from ...model.schema import Shapes
from ...options import StorageOptions
from ...options.layout import ImageOptions, RoleOptions, ShardOptions
from ..commits.draft import Draft
from ..index.datasets import DatasetEntry, DatasetRecord

_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


class Keys:
    """Keys for episodes that have none. They sort by time, and no other writer will choose them."""

    def __init__(self) -> None:
        self._writer = secrets.token_hex(4)
        self._time = 0

    def next(self) -> str:
        self._time = max(self._time + 1, time.time_ns() // 1000)
        return f"{self._time:013x}{self._writer}"

    def for_episodes(self, episodes: Array) -> tuple[pa.Array, Array]:
        """The next keys, one for each item, and numbers in the same order."""
        first = self.next()
        times = self._time + np.arange(len(episodes))
        self._time = int(times[-1])
        text = np.tile(np.frombuffer(first.encode(), np.uint8), (len(times), 1))
        text[:, :13] = _HEX_DIGITS[times[:, np.newaxis] >> np.arange(48, -1, -4) & 15]
        offsets = np.arange(0, text.size + 1, len(first), dtype=np.int32)
        return pa.StringArray.from_buffers(len(text), pa.py_buffer(offsets), pa.py_buffer(text)), times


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
