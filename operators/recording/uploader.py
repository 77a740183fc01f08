"""Committing a recorder's spool, and those that earlier recorders left. Keys are unique, so nothing is added twice."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from ..capture.assembler import Warn
from ..corpus.commits.chain import Chain
from ..corpus.commits.draft import Draft
from ..corpus.index import history
from ..corpus.index.schemas import DELETED, live, with_values
from ..corpus.writing.append import ADDED, append
from ..corpus.writing.batch import Batch
from ..corpus.writing.joining import join_dataset
from ..corpus.writing.upload import DamagedFileError, ShardUpload
from ..errors import ExpiredError, RollmillError, StorageError, describe, file_error, reworded
from ..logs import logger_for
from ..model.schema import merge_shapes
from ..options import Place, StorageOptions
from ..storage import Location, failures
from ..storage.location import in_parallel
from ..storage.outage_log import OutageLog
from ..units import counted
from .spool import (
    DESCRIPTION_FILE,
    DISCARDED,
    Spool,
    SpoolDescription,
    SpooledBatch,
    Verdicts,
    has_batches,
    list_spools,
)

_log = logger_for(__name__)

_BATCHES_PER_COMMIT = 32
_QUICK_DELIVERIES, _SLOW_SECONDS = 1800, 60  # The first are an hour's worth.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 10.0
_KEYS_SHOWN = 10


class Committer:
    """Moves the batches of spools into one corpus.

    Its requests give up quickly when the store is away, since the spool keeps the episodes safe.
    """

    def __init__(self, url: Place, options: StorageOptions | None, warn: Warn) -> None:
        self.corpus = Location.parse(url, options)
        self._url, self._options, self._warn = url, options, warn
        self._chain: Chain | None = None
        # By the shard's id in its spool. They outlive a failed commit, so that the next one copies nothing again.
        self._uploads: dict[str, ShardUpload] = {}

    def connect(self) -> Chain:
        if self._chain is None:
            with failures.impatient():
                self._chain = Chain(history.store_for_writing(self._url, self._options), create=True)
        return self._chain

    def commit(self, spool: Spool) -> Iterator[tuple[int, int]]:
        """Commit what waits, oldest first. Yields how many episodes each commit held, and how many were new."""
        waiting = spool.waiting()
        numbers = list(itertools.islice(waiting, _BATCHES_PER_COMMIT))
        while numbers:
            try:
                with failures.impatient():
                    counts = self._commit(spool, numbers)
            except ExpiredError:
                _log.info("An upload from %s was gone before its commit. It is uploaded again.", spool.path)
                self._chain, self._uploads = None, {}
                continue
            yield counts
            numbers = list(itertools.islice(waiting, _BATCHES_PER_COMMIT))

    def _commit(self, spool: Spool, numbers: Sequence[int]) -> tuple[int, int]:
        chain = self.connect()
        damaged: dict[int, DamagedFileError] = {}
        loaded = []
        for number in numbers:
            try:
                loaded.append(spool.load(number))
            except DamagedFileError as error:
                damaged[number] = error
        self._check_destination(chain, spool, loaded)

        def upload(spooled: SpooledBatch) -> Batch | None:
            try:
                return self._upload(chain, spool, spooled)
            except DamagedFileError as error:
                damaged[spooled.number] = error
                return None

        batches = [batch for batch in in_parallel(upload, loaded) if batch]
        # A take that was discarded stays so, even if the batch that says it has a damaged shard.
        verdicts = {key: verdict for spooled in loaded for key, verdict in spooled.verdicts.items()}
        added = 0
        if batches or verdicts:
            added = chain.commit("record", partial(_publish, spool.description, batches, verdicts))
        for spooled in loaded:
            if spooled.number not in damaged:
                _remove(spool, spooled.number, [shard.id for shard in spooled.shards])
            for shard in spooled.shards:
                self._uploads.pop(shard.id, None)
        for number in sorted(damaged):
            keys, shards = spool.contents(number)
            if _was_removed_in_part(chain, spool, keys, damaged[number]):
                _remove(spool, number, shards)
            else:
                self._set_aside(spool, number, damaged[number])
        spool.passed(numbers[-1])
        return sum(len(batch.rows) for batch in batches), added

    def _check_destination(self, chain: Chain, spool: Spool, loaded: Sequence[SpooledBatch]) -> None:
        """Copy nothing to a place that is away, is another one by now, or would refuse the episodes."""
        index, description = chain.refresh(), spool.description
        if description.endpoint not in (None, self.corpus.endpoint):
            reason = (
                f"was on {description.endpoint} when recording began, and is now looked for on {self.corpus.endpoint}"
            )
            raise file_error(StorageError, self.corpus, reason, "Set the endpoint back.")
        chain.check_in_place()
        dataset = index.dataset_named(description.name)
        if dataset:
            shapes = dataset.record(chain.store).shapes
            for spooled in loaded:
                merge_shapes(shapes, spooled.shapes)

    def _upload(self, chain: Chain, spool: Spool, spooled: SpooledBatch) -> Batch:
        batch = Batch(spool.rows(spooled), spooled.shards, spooled.shapes)
        for shard in batch.shards:
            self._uploads.setdefault(shard.id, ShardUpload(shard, spool.shard_folder(shard.id), chain.store))
        return batch.stored_as([self._uploads[shard.id].run(chain.check_in_place) for shard in batch.shards])

    def _set_aside(self, spool: Spool, number: int, error: DamagedFileError) -> None:
        with failures.explained("set damaged episodes aside in", spool.path.parent):
            folder, keys = spool.set_aside(number)
        held = "Episodes that can no longer be listed"
        if keys:
            held = f"{counted(len(keys), 'episode')} ({', '.join(map(repr, keys[:_KEYS_SHOWN]))}"
            if len(keys) > _KEYS_SHOWN:
                held += f", … {keys[-1]!r}"
            held += ")"
        message = (
            f"{held} of dataset {spool.description.name!r} cannot be committed: {error} Their files are set aside in "
            f"{folder}, and the other episodes go on. If you can restore the file, move that folder into "
            f"{spool.path.parent} for the next recorder; if not, remove it."
        )
        _log.warning("%s", message)
        self._warn(str(folder), message)


def _remove(spool: Spool, number: int, shards: Sequence[str]) -> None:
    with failures.explained("remove committed episodes from", spool.path):
        spool.remove(number, shards)


def _was_removed_in_part(chain: Chain, spool: Spool, keys: Sequence[str], error: DamagedFileError) -> bool:
    """Whether a batch lacks a file only because its recorder died while it removed the batch, after the commit."""
    dataset = chain.index.dataset_named(spool.description.name)
    if not keys or dataset is None or not isinstance(error.__cause__, FileNotFoundError):
        return False
    return len(chain.index.find(dataset.id, keys)) == len(keys)


def _publish(description: SpoolDescription, batches: Sequence[Batch], verdicts: Verdicts, draft: Draft) -> int:
    """Add the batches and apply the verdicts. Returns how many episodes were new."""
    dataset = join_dataset(draft, description.name, description.metadata)
    added = 0
    if batches:
        added = append(draft, dataset, batches, at_end=True)[ADDED]
    rows = live(draft.find(dataset.id, list(verdicts)))
    judged = [verdicts[key] for key in rows["key"].to_pylist()]
    if DISCARDED in judged:
        draft.retire(rows.filter([verdict == DISCARDED for verdict in judged]), DELETED, DISCARDED)
    successes = [verdict for verdict in judged if verdict != DISCARDED]
    if successes:
        marked = rows.filter([verdict != DISCARDED for verdict in judged])
        draft.replace_episodes(marked, with_values(marked, success=pa.array(successes)))
    return added


class Uploader:
    """The thread that empties the spools. After a failure it tries again, for as long as the recorder lives."""

    def __init__(
        self, committer: Committer, spool: Spool, warn: Warn, fail: Callable[[Exception], None], *, slows: bool
    ) -> None:
        self._slows = slows
        self.committed = 0  # Of this recorder's own episodes.
        self._committer, self._spool, self._warn, self._fail = committer, spool, warn, fail
        self._other_spools = deque(path for path in list_spools(spool.path.parent) if path != spool.path)
        self._taken_over: Spool | None = None  # One at a time, as each keeps files open.
        self._recovered = 0  # Of that spool's episodes.
        self._outage = OutageLog(_log)
        self._lock = threading.Lock()
        self._wanted, self._closed = threading.Event(), threading.Event()
        self._wanted.set()
        threading.Thread(target=self._run, name="rollmill-upload", daemon=True).start()

    def wake(self) -> None:
        self._wanted.set()

    def deliver(self) -> None:
        """Commit all that waits, in the caller's thread. Only this recorder's own episodes make it raise."""
        with self._lock:
            if self._closed.is_set():
                return
            try:
                self._commit_left_overs()
            except StorageError as error:
                if failures.is_passing(error) and any(self._spool.waiting()):
                    raise self._with_whereabouts(error) from error
                self._outage.failed(f"An earlier recorder's episodes go on waiting: {error}")
                self._warn("left over", f"{error} An earlier recorder's episodes go on waiting in their spool.")
            try:
                for held, _ in self._committer.commit(self._spool):
                    self.committed += held
            except RollmillError as error:
                raise self._with_whereabouts(error) from error

    def _with_whereabouts(self, error: RollmillError) -> RollmillError:
        return reworded(
            error,
            f"{error} The episodes that are not committed are kept in {self._spool.path}, and the next "
            "recorder for this corpus uploads them.",
        )

    def _commit_left_overs(self) -> None:
        """A failure of the store is raised, and the next call goes on from there. A fault of a spool skips it."""
        while self._other_spools:
            path = self._other_spools[0]
            try:
                self._taken_over = self._taken_over or self._take_over(path)
                if self._taken_over:
                    self._commit_left_over(self._taken_over)
            except (RollmillError, OSError) as error:
                if isinstance(error, StorageError) and not isinstance(error, DamagedFileError):
                    raise
                self._note(
                    path,
                    f"The episodes that an earlier recorder left in {path} cannot be committed: {describe(error)} "
                    "Remove that folder to give them up.",
                )
            self._other_spools.popleft()
            if self._taken_over:
                self._taken_over.release()
            self._taken_over, self._recovered = None, 0

    def _take_over(self, path: Path) -> Spool | None:
        """The spool, unless a recorder holds it, it is gone, or it is for a bucket of this name on another server."""
        try:
            spool = Spool(path, SpoolDescription.read(path))
        except (BlockingIOError, FileNotFoundError):
            return None
        except DamagedFileError:
            if has_batches(path):
                raise
            return None
        endpoint, ours = spool.description.endpoint, self._spool.description.endpoint
        if endpoint in (None, ours):
            return spool
        if has_batches(path):
            self._note(
                path,
                f"The episodes in {path} are for {self._committer.corpus} on {endpoint}, not on {ours}, and wait for a "
                f"recorder with that endpoint. If both name one server, correct it in {path / DESCRIPTION_FILE}.",
            )
        spool.release()
        return None

    def _commit_left_over(self, spool: Spool) -> None:
        for _, added in self._committer.commit(spool):
            self._recovered += added
        if not self._recovered:
            return
        message = f"Committed {counted(self._recovered, 'episode')} that an earlier recorder left."
        ours = self._spool.description.endpoint
        if ours and not spool.description.endpoint:
            message += f" Its spool named no endpoint, so they went to this recorder's, {ours}."
        _log.info("%s", message)
        self._warn(str(spool.path), message)

    def _note(self, spool: Path, message: str) -> None:
        _log.warning("%s", message)
        self._warn(str(spool), message)

    def _run(self) -> None:
        deliveries = 0
        while not self._closed.is_set():
            self._wanted.wait()
            self._wanted.clear()
            self._deliver_until_done()
            deliveries += 1
            if self._slows and deliveries > _QUICK_DELIVERIES:  # Each leaves a snapshot file for good.
                self._closed.wait(_SLOW_SECONDS)

    def _deliver_until_done(self) -> None:
        """Of a run of failures, the user hears of one outage and one other error."""
        has_failed = has_told = False
        for pause in failures.pauses(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS):
            try:
                self.deliver()
                if not self._other_spools:
                    break
            except Exception as error:
                if has_failed:
                    self._outage.failed(f"The upload failed again, and is retried in {pause:.0f} s: {error}")
                else:
                    _log.warning("Uploads have stopped, and are retried: %s", error)
                has_failed = True
                if failures.is_passing(error):
                    self._warn("outage", f"Recording goes on, and uploads resume when the store answers. {error}")
                elif not has_told:
                    has_told = True
                    self._fail(error)
            if self._closed.wait(pause):
                return
        if has_failed:
            self._outage.ended()
            _log.info("Uploads to %s have resumed.", self._committer.corpus)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._taken_over:
                self._taken_over.release()
            self._spool.release()
        self._wanted.set()
