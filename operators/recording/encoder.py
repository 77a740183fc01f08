"""The thread that turns a recorder's blocks into batches in its spool, behind a bounded queue."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..capture.assembler import Assembler, EncodingTask, encode_in_turn
from ..capture.episode_buffer import BLOCK_BYTES, Block, EpisodeBuffer
from ..capture.vector.assembler import VectorAssembler
from ..capture.vector.block import VectorBlock
from ..codecs.chunk import VIDEO
from ..corpus.writing.batch import Batch, BatchWriter
from ..errors import EpisodeError, RollmillError, StorageError, reworded
from ..shutdown import can_start_threads
from ..units import counted
from .spool import DISCARDED, Spool, Verdicts

QUEUE_BYTES = 32 * 2**20
_POLL_SECONDS = 0.1  # Waking the thread for every short episode would cost more than the episode.
_ENCODING_THREADS = 4
_QUICK_FRAME_BYTES = 2**18  # Smaller frames encode so fast that threads would mostly trade the interpreter lock.


class TakeVerdict(NamedTuple):
    key: str
    verdict: bool | str


class CameraPool:
    """Encodes an episode's cameras side by side."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_ENCODING_THREADS - 1, "rollmill-encode")

    def encode(self, jobs: Sequence[EncodingTask]) -> None:
        slow = [
            stream for stream, _ in jobs if stream.codec.name == VIDEO or stream.type.row_bytes > _QUICK_FRAME_BYTES
        ]
        if len(slow) < 2 or not can_start_threads():
            encode_in_turn(jobs)
            return
        futures = [self._threads.submit(stream.add, rows) for stream, rows in jobs[1:]]
        try:
            encode_in_turn(jobs[:1])
        finally:
            wait(futures)
        for future in futures:
            future.result()

    def close(self) -> None:
        self._threads.shutdown()


class Encoder:
    """Encodes blocks in a thread of its own, and puts a batch in the spool every `interval`."""

    def __init__(
        self,
        assembler: Assembler,
        vector_assembler: VectorAssembler,
        writer: BatchWriter,
        spool: Spool,
        interval: float,
        spooled: Callable[[], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self.waits, self.waited_seconds = 0, 0.0
        self._assembler, self._writer, self._spool = assembler, writer, spool
        self._vector_assembler = vector_assembler
        self._interval, self._spooled, self._fail = interval, spooled, fail
        self._queue: deque[Block | VectorBlock | TakeVerdict | threading.Event | None] = deque()
        self._bytes_in = self._bytes_out = 0  # Each is changed by one side only.
        self._has_work, self._has_room = threading.Event(), threading.Event()
        self._failed: weakref.WeakSet[EpisodeBuffer] = weakref.WeakSet()
        self._added = self._pending = 0
        self._verdicts: Verdicts = {}
        self._unspooled: list[tuple[Batch, Verdicts]] = []
        self._due: float | None = None
        self._thread = threading.Thread(target=self._run, name="rollmill-record", daemon=True)
        self._thread.start()

    def put(self, block: Block | VectorBlock) -> bool:
        """Queue a block. Returns whether it had to wait for room."""
        self._bytes_in += block.bytes
        self._queue.append(block)
        if self._bytes_in - self._bytes_out < BLOCK_BYTES:
            return False
        self._has_work.set()
        if self._bytes_in - self._bytes_out <= max(QUEUE_BYTES, 2 * block.bytes):
            return False
        started = time.monotonic()
        while self._bytes_in - self._bytes_out > max(QUEUE_BYTES, 2 * block.bytes):
            self._has_room.wait(_POLL_SECONDS)
            self._has_room.clear()
        self.waits += 1
        self.waited_seconds += time.monotonic() - started
        return True

    def judge(self, key: str, verdict: bool | str) -> None:
        self._queue.append(TakeVerdict(key, verdict))

    def flush(self) -> None:
        """Wait until every finished take is in the spool."""
        done = threading.Event()
        self._queue.append(done)
        self._has_work.set()
        done.wait()

    def close(self) -> None:
        self._queue.append(None)
        self._has_work.set()
        self._thread.join()

    def _run(self) -> None:
        while True:
            self._has_work.wait(_POLL_SECONDS)
            self._has_work.clear()
            while self._queue:
                item = self._queue.popleft()
                if isinstance(item, Block):
                    self._encode(item)
                elif isinstance(item, VectorBlock):
                    self._encode_steps(item)
                elif isinstance(item, TakeVerdict):
                    self._verdicts[item.key] = item.verdict
                    self._start_interval()
                else:
                    self._seal()
                    if item is None:
                        return
                    item.set()
                self._seal_if_due()
            self._seal_if_due()

    def _encode(self, block: Block) -> None:
        take = block.take
        try:
            if take.is_discarded or (self._failed and take in self._failed):
                self._assembler.drop(take)
            else:
                self._assemble(block)
        except Exception as error:
            self._assembler.drop(take)
            self._failed.add(take)
            if isinstance(error, EpisodeError):
                self._fail(EpisodeError(f"Episode {take.key!r} was not recorded: {error}"))
            else:
                self._fail(self._with_losses(error, 1))
        self._make_room(block.bytes)

    def _encode_steps(self, block: VectorBlock) -> None:
        try:
            if block.endings:
                self._start_interval()
            self._vector_assembler.add(block)
        except Exception as error:
            self._fail(error)
        if self._vector_assembler.is_due:
            self._store_tables()
        self._make_room(block.bytes)

    def _store_tables(self) -> None:
        try:
            for table in self._vector_assembler.cut():
                self._pending += len(table)
                try:
                    self._writer.add_table(table)
                except Exception as error:
                    self._fail(self._with_losses(error, 0))
        except Exception as error:
            self._fail(error)

    def _make_room(self, size: int) -> None:
        self._bytes_out += size
        if self._bytes_in - self._bytes_out > QUEUE_BYTES // 2:
            self._has_room.set()

    def _assemble(self, block: Block) -> None:
        episode = self._assembler.add(block)
        if episode:
            self._writer.add(episode, self._added)
            self._added += 1
            self._pending += 1
            self._start_interval()

    def _start_interval(self) -> None:
        if self._due is None:
            self._due = time.monotonic() + self._interval

    def _seal_if_due(self) -> None:
        if self._due and (time.monotonic() >= self._due or self._writer.has_full_shard):
            self._seal()

    def _seal(self) -> None:
        self._due = None
        self._store_tables()
        try:
            if self._pending or self._verdicts:
                self._unspooled.append((_without_discarded(self._writer.finish(), self._verdicts), self._verdicts))
                self._pending, self._verdicts = 0, {}
            while self._unspooled:
                self._spool.put(*self._unspooled[0])
                del self._unspooled[0]
                self._spooled()
        except Exception as error:
            self._fail(self._with_losses(error, 0))

    def _with_losses(self, error: Exception, lost: int) -> Exception:
        """The error, with how many episodes it cost. A full disk can take an unfinished shard with it."""
        kept = len(self._writer.keys())
        lost += max(0, self._pending - kept)
        self._pending = kept
        if not lost or not isinstance(error, RollmillError | OSError):
            return error
        message = f"{error} {counted(lost, 'episode')} could not be recorded."
        failure: RollmillError = StorageError(message)
        if isinstance(error, RollmillError):
            failure = reworded(error, message)
        failure.__cause__ = error
        return failure


def _without_discarded(batch: Batch, verdicts: Verdicts) -> Batch:
    """The batch less the takes that were discarded in time. Their data is uploaded only if others share its shard."""
    if not verdicts:
        return batch
    discarded = pa.array([key for key, verdict in verdicts.items() if verdict == DISCARDED], pa.string())
    rows = batch.rows.filter(pc.invert(pc.is_in(batch.rows["key"], discarded)))
    used = set(rows["shard"].unique().to_pylist())
    return Batch(rows, [shard for shard in batch.shards if shard.id in used], batch.shapes)
