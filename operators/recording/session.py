"""What stands behind a recorder: it takes blocks, and sees them encoded, spooled and committed."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..capture.assembler import Assembler
from ..capture.episode_buffer import BLOCK_BYTES, Block, EpisodeBuffer
from ..capture.origin import storable_seed
from ..capture.stacking import declared_shapes
from ..capture.vector.assembler import VectorAssembler
from ..capture.vector.block import VectorBlock
from ..corpus.index.datasets import DatasetRecord, check_dataset_name
from ..corpus.shards.layout import Layout
from ..corpus.writing.batch import BatchWriter
from ..corpus.writing.joining import Keys, WritingOptions
from ..envs.adapters.single import own_name
from ..envs.recipe import AnyEnv, AnyVectorEnv, describe_environment
from ..errors import ConflictError, EpisodeError, RecordingWarning, RollmillError, StorageError, UsageError
from ..logs import logger_for
from ..model.json_values import to_json, to_plain
from ..model.schema import Shapes, merge_shapes
from ..model.spaces import AnySpace, space_from_plain
from ..options import Place, Time
from ..storage import failures
from ..units import counted, parse_duration
from .encoder import CameraPool, Encoder
from .spool import DISCARDED, Spool, spools_for
from .uploader import Committer, Uploader

_log = logger_for(__name__)


class _DefaultSeconds(int):
    """A number that the user did not choose, and so need not hold for ever."""


_DEFAULT_INTERVAL = _DefaultSeconds(2)


class RecordingOptions(WritingOptions):
    """The keywords of both recorders, which `Recorder` describes."""

    _: KW_ONLY
    instruction: str | None = None
    render: bool = False
    timestamps: bool = False
    fps: float | None = None
    commit_interval: Time = _DEFAULT_INTERVAL
    spool: Place | None = None


@dataclass(frozen=True)
class RecorderStats:
    """What a recorder has done so far. Takes count once they have ended, even if they are discarded later."""

    episodes: int
    steps: int
    committed: int
    waits: int  # How often `step` had to wait for the encoder.
    waited_seconds: float


class RecordingSession:
    """Sees one recorder's takes encoded, spooled and committed.

    Its threads leave warnings and failures in `news`, for `tell` to raise in the caller's thread.
    """

    def __init__(
        self,
        env: AnyEnv | AnyVectorEnv,
        spaces: tuple[AnySpace, AnySpace],
        spec: dict[str, Any] | None,
        url: Place,
        name: str | None,
        options: RecordingOptions,
    ) -> None:
        if name is not None:
            self.name = check_dataset_name(name)
        elif spec:
            self.name = check_dataset_name(spec["id"])
        else:
            self.name = check_dataset_name(own_name(env.unwrapped))
        self.news: deque[Exception] = deque()
        self.is_closed = False
        self._said: set[str] = set()
        self._keys, self._owner = Keys(), os.getpid()
        self._episodes = self._steps = 0

        metadata = describe_environment(spaces, spec, env.metadata)
        fps = options.fps
        if fps is not None:
            if not 0 < fps < 1e9:
                raise UsageError(f"Expected fps above zero, found {fps!r}.")
            metadata["fps"] = to_plain(fps)
        metadata |= options.dataset_metadata()
        interval = parse_duration(options.commit_interval)
        layout = Layout().updated(options).for_dataset(metadata)

        committer, shapes = Committer(url, options.storage_options, self.warn), None
        try:
            chain = committer.connect()
            layout = Layout.of(chain.snapshot).updated(options).for_dataset(metadata)
            entry = chain.index.dataset_named(self.name)
            if entry:
                record = entry.record(chain.store)
                if name is None and (entry.source or record.settings):
                    raise ConflictError(
                        f"Dataset {self.name!r} was made by a job such as `collect`, whose --overwrite would remove "
                        "these recordings too. Give the recorder a name of its own, or this name to add to it."
                    )
                shapes = self._shapes_to_keep(record, metadata, spaces)
                layout = layout.for_dataset(record.metadata, metadata)
        except StorageError as error:
            if not failures.is_passing(error):
                raise
            _log.warning("Recording starts while the store is away: %s", error)
            self.warn("outage", f"Recording starts all the same, and uploads begin when the store answers. {error}")

        folder = spools_for(committer.corpus, options.spool)
        spool = Spool.create(folder, self.name, metadata, committer.corpus.endpoint)
        self._pool = CameraPool()
        slows = isinstance(options.commit_interval, _DefaultSeconds)
        self._uploader = Uploader(committer, spool, self.warn, self.news.append, slows=slows)
        fps = metadata.get("fps")
        assembler = Assembler(spaces, layout, fps, self.warn, self._pool.encode, BLOCK_BYTES)
        tables = VectorAssembler(spaces, layout, fps, self._keys.for_episodes, self.warn, self._reject)
        writer = BatchWriter(spool.store, layout, shapes)
        self._encoder = Encoder(assembler, tables, writer, spool, interval, self._uploader.wake, self.news.append)

    def _reject(self, error: RollmillError, keys: pa.ChunkedArray) -> None:
        which = counted(len(keys), "episode")
        self.news.append(EpisodeError(f"{which}, from {keys[0].as_py()!r} on, could not be recorded: {error}"))

    def _shapes_to_keep(
        self, record: DatasetRecord, metadata: Mapping[str, Any], spaces: tuple[AnySpace, AnySpace]
    ) -> Shapes:
        """Refuse a dataset of other shapes now, rather than after the first take."""
        stored = [record.metadata.get(key) for key in ("observation_space", "action_space")]
        try:
            if all(stored):
                merge_shapes(declared_shapes(*map(space_from_plain, stored)), declared_shapes(*spaces))
        except EpisodeError as error:
            raise ConflictError(f"Cannot record into {self.name!r}: {error} Give another name.") from error
        before, now = (to_json(each.get("env_spec"), sort_keys=True) for each in (record.metadata, metadata))
        if "env_spec" in record.metadata and before != now:
            self.warn(
                "spec",
                f"Dataset {self.name!r} was recorded from an environment with other settings, and will describe only "
                "this one. To keep both replayable, give another name.",
            )
        return record.shapes

    @property
    def stats(self) -> RecorderStats:
        encoder = self._encoder
        return RecorderStats(
            self._episodes, self._steps, self._uploader.committed, encoder.waits, encoder.waited_seconds
        )

    def check_open(self) -> None:
        if not self.is_open_here():
            raise UsageError(
                f"The recorder for {self.name!r} is closed, or belongs to another process. Make a new one."
            )

    def begin(self, observation: object, info: object, seed: int | None, instruction: str | None) -> EpisodeBuffer:
        seed = storable_seed(seed, self.warn)
        return EpisodeBuffer(self._hand_on, self._keys.next(), observation, info, seed, instruction, BLOCK_BYTES)

    def add_steps(self, block: VectorBlock) -> None:
        for endings in block.endings:
            self._episodes += int(np.count_nonzero(endings.steps))
            self._steps += int(endings.steps.sum())
        self._hand_on(block)

    def end(self, take: EpisodeBuffer, cut_by: str | None = None) -> None:
        """Hand a take on to be stored. One without steps is no episode."""
        steps = take.num_steps
        if steps:
            if cut_by:
                take.metadata["cut_short_by"] = cut_by
            self._episodes += 1
            self._steps += steps
            take.end(complete=cut_by is None)

    def _hand_on(self, block: Block | VectorBlock) -> None:
        if self._encoder.put(block):
            self.warn(
                "waiting",
                "Encoding has fallen behind, so `step` waits for it. Nothing is dropped, and `stats` counts the waits. "
                "To keep a robot's rate, record fewer or smaller pictures, or use images='jpeg'.",
            )

    def discard(self, take: EpisodeBuffer) -> None:
        take.is_discarded = True
        if take.complete is None:
            take.end(complete=False)
        else:
            self._encoder.judge(take.key, DISCARDED)

    def mark(self, take: EpisodeBuffer, success: bool) -> None:
        take.success = success
        if take.complete is not None and not take.is_discarded:
            self._encoder.judge(take.key, success)

    def warn(self, subject: str, message: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            self.news.append(RecordingWarning(message))

    def tell(self, depth: int = 1) -> None:
        """`depth` is how many of our own calls lie between the user's code and this one."""
        while self.news:
            item = self.news.popleft()
            if not isinstance(item, Warning):
                raise item
            warnings.warn(item, stacklevel=2 + depth)

    def flush(self) -> None:
        if not self.is_closed:
            self._encoder.flush()
            self._uploader.deliver()
        self.tell()

    def is_open_here(self) -> bool:
        return not self.is_closed and os.getpid() == self._owner

    def close(self) -> None:
        self.is_closed = True
        self._encoder.close()
        self._pool.close()
        try:
            self._uploader.deliver()
        except Exception as error:
            self.news.append(error)
        finally:
            self._uploader.close()
        errors = [item for item in self.news if not isinstance(item, Warning)]
        for failure in errors:
            self.news.remove(failure)
        self.tell()
        if errors:
            first = errors[0]
            for other in set(map(str, errors)) - {str(first)}:
                first.add_note(f"Also: {other}")
            raise first
