"""Cutting a UniEnv buffer into episodes."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...containers.candidate import Candidate
from ...containers.documents import MAX_JSON_BYTES, lookup, read_object, step_rate
from ...containers.listing import fingerprint
from ...containers.parquet.rows import RowNumbers, compact, expand
from ...errors import bad_content, bad_source
from ...model.columns import Array, ColumnLike, as_column, read_all
from ...model.episode import EpisodeData
from ...model.json_values import to_plain
from ...storage import FileInfo, Location
from ..final_row import with_final_row
from ..source import Entry, Plan, Source, spaced
from .buffer import RingBuffer
from .storages import ParquetStorage, StoragePart, VideoStorage

_PLAIN, _TRAJECTORIES = "ReplayBuffer", "TrajectoryReplayBuffer"
_OBSERVED, _FOLLOWING = ("obs", "observation"), ("next_obs", "next_observation")
_KEPT = ("action", "reward", "terminated", "truncated")
_ENDS = ("terminated", "truncated", "done")
_LARGEST_METADATA_BYTES = 2**20


class _UnienvLocator(NamedTuple):
    rows: RowNumbers  # Counted from the oldest.
    parts: list[StoragePart]
    id: int | None = None
    data: tuple[int, list[StoragePart]] | None = None  # Its row of `episode_data`.


class UnienvSource(Source[_UnienvLocator]):
    """A folder that holds a `ReplayBuffer` or a `TrajectoryReplayBuffer`."""

    format = "unienv"

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        file = candidate.children.get("metadata.json")
        if file is None or file.is_folder or file.size > MAX_JSON_BYTES:
            return None
        content = (candidate.location / file.name).read()
        is_buffer = any(f'"{kind}"'.encode() in content for kind in (_PLAIN, _TRAJECTORIES))
        if is_buffer and b'"type"' in content:
            return candidate.location
        return None

    @cached_property
    def _document(self) -> dict[str, Any]:
        file = self.location / "metadata.json"
        document = read_object(file)
        if document.get("type") not in (_PLAIN, _TRAJECTORIES):
            raise bad_source(file, f"has the type {document.get('type')!r}; expected {_PLAIN} or {_TRAJECTORIES}")
        return document

    @cached_property
    def _steps(self) -> RingBuffer:
        folder = self.location
        if self._document["type"] == _TRAJECTORIES:
            folder /= "step_data"
        buffer = RingBuffer(folder, self.resources)
        if self.expected:
            episodes = [buffer.slots(expand(entry.locator.rows)) for entry in self.expected]
            wanted = range(min(int(slots.min()) for slots in episodes), max(int(slots.max()) for slots in episodes) + 1)
            is_interleaved = any((np.diff(slots) > 1).any() for slots in episodes)
            for storage in buffer.storages:
                storage.wanted, storage.is_interleaved = wanted, is_interleaved
        return buffer

    @cached_property
    def _episode_data(self) -> RingBuffer | None:
        if self._document["type"] == _TRAJECTORIES and (self.location / "episode_data/metadata.json").exists():
            return RingBuffer(self.location / "episode_data", self.resources)
        return None

    def plan(self) -> Plan[_UnienvLocator]:
        steps = self._steps
        entries, shared = [], []
        before: set[FileInfo] = set()
        reached = 0  # The row after the last of any episode so far.
        for number, (id, rows) in enumerate(sorted(self._cut(), key=lambda cut: int(cut[1][0]))):
            episode = _UnienvLocator(compact(rows), steps.parts_for(rows), id, self._locate_data(id))
            parts = list(episode.parts)
            if episode.data:
                parts += episode.data[1]
            version = fingerprint(steps.slots(rows).tobytes(), [part.version for part in parts], steps.leaves)
            size = max(1, sum(part.size for part in parts))
            entries.append(Entry(f"episode_{number if id is None else id}", version, size, episode))
            pieces = {
                file
                for storage, part in zip(steps.storages, episode.parts, strict=True)
                for file, _ in part.files
                if isinstance(storage, ParquetStorage | VideoStorage)
            }
            overlap = sum(storage.shared_bytes(max(0, reached - int(rows[0]))) for storage in steps.storages)
            shared.append(overlap + sum(file.size for file in pieces & before))
            before, reached = pieces, max(reached, int(rows[-1]) + 1)
        return Plan(spaced(entries, shared), self._metadata(), positional_keys=True)

    def _cut(self) -> list[tuple[int | None, Array]]:
        """Each episode's id, if it has one, and its rows."""
        steps = self._steps
        if not steps.count:
            return []
        if self._document["type"] == _TRAJECTORIES:
            buffer = RingBuffer(self.location / "step_episode_ids", self.resources)
            if buffer.count != steps.count or list(buffer.leaves) != [()]:
                raise bad_source(
                    buffer.location, f"should hold one id for each of {steps.count:,} steps", "Restore it."
                )
            ids = buffer.scan(())
            self.account.map("step_episode_ids", "key")
            return [(int(ids[rows[0]]), rows) for rows in _grouped(ids)]
        segments = steps.document.get("physical_segments")
        flags = [(name,) for name in _ENDS if (name,) in steps.leaves]
        if segments is not None:
            episodes = self._segments(segments)
        elif flags:
            episodes = self._cut_at_flags(flags)
        else:
            episodes = self._cut_unmarked()
        return [(None, rows) for rows in episodes]

    def _cut_at_flags(self, flags: list[tuple[str]]) -> list[Array]:
        steps = self._steps
        ends = np.logical_or.reduce([steps.scan(flag).astype(bool) for flag in flags])
        environments = [np.arange(steps.count)]
        if ("env_index",) in steps.leaves:
            environments = _grouped(steps.scan(("env_index",)))
        return [episode for rows in environments for episode in np.split(rows, np.flatnonzero(ends[rows[:-1]]) + 1)]

    def _cut_unmarked(self) -> list[Array]:
        steps = self._steps
        rows = np.arange(steps.count)
        videos = [storage for storage in steps.storages if isinstance(storage, VideoStorage)]
        if not videos:
            self.account.guess("Nothing marks where episodes end, so the whole buffer is taken as one episode.")
            return [rows]
        self.account.guess("Nothing marks where episodes end, so each video file is taken as one episode.")
        starts = {steps.row_at(first) for _, first in videos[0].files}
        return np.split(rows, sorted(start for start in starts if 0 < start < steps.count))

    def _segments(self, segments: Any) -> list[Array]:
        steps = self._steps
        try:
            spans = sorted((steps.row_at(first), steps.row_at(last) + 1) for first, last in segments)
            ends = [0, *(int(end) for span in spans for end in span), steps.count]
        except (TypeError, ValueError, OverflowError):
            ends = [1, 0]
        if ends != sorted(ends):
            raise bad_content(
                steps.location / "metadata.json",
                f"physical_segments should be pairs of slots that do not overlap and lie among the {steps.count:,} "
                "rows",
                "Restore it.",
            )
        cuts = sorted(set(ends))
        if len(cuts) - 1 > len(spans):
            self.account.guess("Some rows lie in no segment. Each run of them is taken as one episode.")
        return np.split(np.arange(steps.count), cuts[1:-1])

    def _locate_data(self, id: int | None) -> tuple[int, list[StoragePart]] | None:
        row = lookup(self._document, "episode_id_to_index_map", str(id))
        if row is None or self._episode_data is None:
            return None
        buffer = self._episode_data
        if type(row) is not int or not 0 <= row < buffer.count:
            raise bad_source(buffer.location, f"has {buffer.count:,} rows, but episode {id} is said to be row {row!r}")
        return row, buffer.parts_for(np.array([row]))

    def _metadata(self) -> dict[str, Any]:
        steps = self._steps
        videos = {
            "/".join(storage.only_leaf): {name: storage.settings.get(name) for name in ("fps", "codec_base")}
            for storage in steps.storages
            if isinstance(storage, VideoStorage)
        }
        metadata = {
            "space": steps.document["single_instance_space"],
            "capacity": steps.capacity,
            "offset": steps.offset,
        }
        for name in ("single_instance_space", "capacity", "offset"):
            self.account.map(f"metadata.json:{name}", "dataset metadata")
        rate = step_rate(*(video["fps"] for video in videos.values()))
        if rate:
            self.account.guess(f"Steps carry no times, so the videos' frame rate, {rate['fps']:g}, is taken as theirs.")
        metadata |= rate
        if videos:
            metadata["videos"] = videos
        return metadata

    def read(self, entry: Entry[_UnienvLocator]) -> EpisodeData:
        episode = entry.locator
        self.absent_parts = ()
        leaves = self._steps.read(expand(episode.rows), episode.parts)
        tops = {path[0] for path in leaves if path}
        observed = next((name for name in _OBSERVED if name in tops), None)
        following = next((name for name in _FOLLOWING if name in tops), None)
        columns: dict[str, ColumnLike] = {}
        for path, column in leaves.items():
            top = next(iter(path), observed)  # A row that is one array is the observation.
            rest = path[1:]
            field = "/".join(path) or "data"
            if top == observed:
                name = "/".join(["observation", *rest])
                if following and (following, *rest) in leaves:
                    after = (following, *rest)
                    column = with_final_row(column, leaves[after], (field, "/".join(after)), self.account)
                    self.account.map(
                        "/".join(after), name, "its last row is appended; the others repeat the observation"
                    )
            elif top == following and (observed, *rest) in leaves:
                continue
            elif top in _KEPT:
                name = field
            else:
                name = f"info/{field}"
            how = ""
            if name in _ENDS and isinstance(column, np.ndarray) and column.dtype != bool:
                column, how = column != 0, "true where not zero"
            columns[name] = column
            self.account.map(field, name, how)
        return EpisodeData(entry.key, columns, len(episode.rows), metadata=self._episode_metadata(episode))

    def _episode_metadata(self, episode: _UnienvLocator) -> dict[str, Any]:
        if episode.id is None:
            return {}
        if episode.data is None or self._episode_data is None:
            if lookup(self._document, "episode_id_to_index_map", str(episode.id)) is not None:
                self.absent_parts = ["episode_data"]
                self.account.warn("metadata.json lists rows of episode_data/, which is absent. Episodes lack them.")
            return {"id": episode.id}
        values = {}
        for path, column in self._episode_data.read(np.array([episode.data[0]]), episode.data[1]).items():
            name = "/".join(path) or "data"
            if as_column(column).type.row_bytes > _LARGEST_METADATA_BYTES:
                self.account.drop(f"episode_data/{name}", "it is too large for metadata")
                self.account.warn(f"'episode_data/{name}' is left out: it is too large for an episode's metadata.")
            else:
                values[name] = to_plain(read_all(column)[0])
                self.account.map(f"episode_data/{name}", "episode metadata")
        return {"id": episode.id, "episode_data": values}


def _grouped(labels: Array) -> list[Array]:
    """The rows that have each label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(labels[order][1:] != labels[order][:-1]) + 1)
