"""Finished episodes on the local disk, from when they are encoded until they are committed.

A spool is a folder with `lock`, `dataset.json`, the shards in `shards/`, and two files for each batch in `parcels/`.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..corpus.files.file_ref import FileRef, checksum, unique_name
from ..corpus.files.parquet import from_parquet
from ..corpus.files.store import CorpusFiles
from ..corpus.index.schemas import EPISODES
from ..corpus.shards.description import EPISODES_FILE, Shard
from ..corpus.writing.batch import Batch
from ..corpus.writing.upload import DamagedFileError, check_local, explain_unreadable
from ..errors import describe, file_error
from ..model.schema import Shapes
from ..options import Place
from ..storage import Location, failures, local

DISCARDED = "discarded"
Verdicts = dict[str, bool | str]  # By key: whether the take succeeded, or DISCARDED.

DESCRIPTION_FILE = "dataset.json"
_LOCK_FILE = "lock"
_BATCHES, _SHARDS = "parcels", "shards"
_SUFFIXES = ("json", "parquet")  # Of a batch's two files.
_DAMAGED = "damaged"  # Beside the spools.
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError)  # What reading JSON of another form raises.


@dataclass(frozen=True)
class SpoolDescription:
    """Where a spool's episodes belong. Early spools name neither endpoint nor host."""

    name: str
    metadata: Mapping[str, Any]
    endpoint: str | None = None
    host: str | None = None

    @classmethod
    def read(cls, spool: Path) -> SpoolDescription:
        file = spool / DESCRIPTION_FILE
        try:
            plain = json.loads(file.read_bytes())
            if plain.get("checksum") not in (None, _checksum_of([plain["name"], plain["metadata"]])):
                raise ValueError("it does not match its checksum")
            return cls(plain["name"], plain["metadata"], plain.get("endpoint"), plain.get("host"))
        except (FileNotFoundError, *_MALFORMED) as error:
            reason = f"is damaged ({describe(error)})"
            message = f"{file}, which names their dataset, {reason}."
            raise DamagedFileError(message, file=file, reason=reason) from error

    def write(self, spool: Path) -> None:
        """The checksum leaves out the endpoint, which the user may correct."""
        plain = asdict(self) | {"checksum": _checksum_of([self.name, self.metadata])}
        (Location.parse(spool) / DESCRIPTION_FILE).write(json.dumps(plain).encode())


@dataclass(frozen=True)
class SpooledBatch:
    """What one commit interval produced. Its verdicts may be about takes of earlier batches."""

    number: int
    rows: FileRef
    shards: list[Shard]
    shapes: Shapes
    verdicts: Verdicts


def spools_for(corpus: Location, root: Place | None) -> Path:
    """The folder in which every recorder of this corpus has its spool."""
    root = root or os.environ.get("ROLLMILL_SPOOL") or _default_root()
    return Path(root).expanduser().absolute() / checksum(os.fsencode(str(corpus)))


def _default_root() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rollmill", "spool")
    with contextlib.suppress(OSError):
        state.mkdir(0o700, parents=True, exist_ok=True)
    if os.access(state, os.W_OK):
        return state
    return Path(tempfile.gettempdir(), f"rollmill-spool-{os.getuid()}")  # Containers often have no home.


def list_spools(folder: Path) -> list[Path]:
    """This user's spools, oldest first. A folder with neither description nor batches is only just being made."""
    found = set()
    for part in (*folder.glob(f"*/{DESCRIPTION_FILE}"), *folder.glob(f"*/{_BATCHES}")):
        with contextlib.suppress(FileNotFoundError):
            if part.stat().st_uid == os.getuid():
                found.add(part.parent)
    return sorted(found)


def has_batches(spool: Path) -> bool:
    return any(_batch_numbers(spool))


def _batch_numbers(spool: Path, suffixes: Sequence[str] = ("json",)) -> Iterator[int]:
    """Of the batches' files. They count from 1, and come in no order."""
    with contextlib.suppress(FileNotFoundError), os.scandir(spool / _BATCHES) as entries:
        for entry in entries:
            stem, _, suffix = entry.name.partition(".")
            if suffix in suffixes and stem.isdecimal():
                yield int(stem)


class Spool:
    """One recorder's folder, locked while that recorder, or the one that took it over, lives.

    Raises BlockingIOError if another holds it, or may.
    """

    def __init__(self, path: Path, description: SpoolDescription) -> None:
        self.path, self.description = path, description
        self.store = CorpusFiles(Location.parse(path))
        self._for_unclaimed_shards: Path | None = None
        with contextlib.ExitStack() as locks:
            # NFS shows other machines only the locks on files. Earlier versions look only at the folder's.
            locks.enter_context(_locked(path, os.O_RDONLY))
            try:
                locks.enter_context(_locked(path / _LOCK_FILE, os.O_RDWR | os.O_CREAT))
            except BlockingIOError:
                raise
            except OSError as error:
                # Where files cannot be locked, only the machine that made the spool can tell that it is free.
                if description.host not in (None, socket.gethostname()):
                    raise BlockingIOError from error
            # Two numbers stand for all that waits, however long an outage lasts.
            self._oldest = min(_batch_numbers(path, _SUFFIXES), default=1)
            self._newest = max(_batch_numbers(path, _SUFFIXES), default=0)
            self._locks = locks.pop_all()

    @classmethod
    def create(cls, folder: Path, name: str, metadata: Mapping[str, Any], endpoint: str | None) -> Spool:
        path = folder / unique_name()
        with failures.explained("make the recorder's spool", path):
            local.make_folder(path)
            spool = cls(path, SpoolDescription(name, metadata, endpoint, socket.gethostname()))
        spool.description.write(path)
        return spool

    def put(self, batch: Batch, verdicts: Verdicts) -> None:
        """Keep a batch whose shards are in `store`. It counts once its JSON file is there."""
        number = self._newest + 1
        rows = self.store.write(_batch_file(number, "parquet"), EPISODES.to_bytes(batch.rows))
        shards = [shard.to_row(0) for shard in batch.shards]
        plain = {"rows": vars(rows), "shards": shards, "shapes": batch.shapes, "verdicts": verdicts}
        self.store.write(_batch_file(number, "json"), json.dumps(plain | {"checksum": _checksum_of(plain)}).encode())
        self._newest = number

    def waiting(self) -> Iterator[int]:
        """The numbers of the batches that are not yet committed, oldest first. One may have lost a file."""
        for number in range(self._oldest, self._newest + 1):
            if any((self.path / _batch_file(number, suffix)).exists() for suffix in _SUFFIXES):
                yield number

    def load(self, number: int) -> SpooledBatch:
        """Raises DamagedFileError, as does `rows`."""
        file = self.path / _batch_file(number, "json")
        try:
            plain = json.loads(file.read_bytes())
            expected = plain.pop("checksum", None)  # Early spools have none.
            if expected not in (None, _checksum_of(plain)):
                raise ValueError("it does not match its checksum")
            shards = [Shard.from_row(row) for row in plain["shards"]]
            return SpooledBatch(number, FileRef(**plain["rows"]), shards, plain["shapes"], plain["verdicts"])
        except _MALFORMED as error:
            raise file_error(DamagedFileError, file, f"is damaged ({describe(error)})") from error
        except OSError as error:
            raise explain_unreadable(error, file) from error

    def rows(self, batch: SpooledBatch) -> pa.Table:
        check_local(self.path / batch.rows.path, batch.rows)
        return EPISODES.from_bytes(self.store.read(batch.rows))

    def shard_folder(self, id: str) -> Path:
        return Path((self.store.root / _SHARDS / id).path)

    def remove(self, number: int, shards: Iterable[str]) -> None:
        """Forget a batch that is committed."""
        for suffix in _SUFFIXES:
            (self.path / _batch_file(number, suffix)).unlink(missing_ok=True)
        for id in shards:
            shutil.rmtree(self.shard_folder(id), ignore_errors=True)

    def passed(self, number: int) -> None:
        """Note that no batch up to this one waits any more."""
        self._oldest = number + 1

    def set_aside(self, number: int) -> tuple[Path, list[str]]:
        """Move a damaged batch to a spool of its own, which no recorder looks at. Returns that, and the keys in it."""
        target = self.path.parent / _DAMAGED / f"{self.path.name}-{number}"
        keys, shards = self.contents(number)
        if not shards:
            self._for_unclaimed_shards = target
        local.make_folder(target / _BATCHES)
        local.make_folder(target / _SHARDS)
        self.description.write(target)
        # The JSON file goes last, so that the next recorder finishes a move that was cut short.
        names = [*(f"{_SHARDS}/{id}" for id in shards), _batch_file(number, "parquet"), _batch_file(number, "json")]
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.rename(self.path / name, target / name)
        return target, keys

    def contents(self, number: int) -> tuple[list[str], list[str]]:
        """A damaged batch's keys and shards, from whichever of its files can still be read."""
        rows = self.path / _batch_file(number, "parquet")
        try:
            shards = [shard.id for shard in self.load(number).shards]
        except DamagedFileError:
            shards = list(dict.fromkeys(_column_if_readable(rows, "shard")))
        keys = _column_if_readable(rows, "key")
        if not keys:
            for id in shards:
                keys += _column_if_readable(self.shard_folder(id) / EPISODES_FILE, "key")
        return keys, shards

    def release(self) -> None:
        """Leave what is waiting to the next recorder, or else remove the spool."""
        with contextlib.suppress(OSError):
            with self._locks:
                if has_batches(self.path) or any(self.waiting()):
                    return
                if self._for_unclaimed_shards and (self.path / _SHARDS).exists():
                    os.rename(self.path / _SHARDS, self._for_unclaimed_shards / _SHARDS)
            shutil.rmtree(self.path, ignore_errors=True)  # NFS cannot remove a folder while its lock file is open.


@contextlib.contextmanager
def _locked(path: Path, flags: int) -> Iterator[None]:
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _batch_file(number: int, suffix: str) -> str:
    return f"{_BATCHES}/{number:010d}.{suffix}"


def _checksum_of(plain: object) -> str:
    return checksum(json.dumps(plain).encode())


def _column_if_readable(file: Path, name: str) -> list[str]:
    try:
        return [str(value) for value in from_parquet(file.read_bytes())[name].to_pylist()]
    except (OSError, pa.ArrowException, *_MALFORMED):
        return []
