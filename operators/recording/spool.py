"""Finished episodes on the local disk, from when they are encoded until they are committed."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..corpus.batch import Batch
from ..corpus.shard import Shard
from ..corpus.store import FileRef, Store, checksum, unique_name
from ..corpus.table import from_parquet, to_parquet
from ..corpus.tables import EPISODES
from ..storage import Location, Place, failures, local

DISCARDED = "discarded"
Verdicts = dict[str, bool | str]  # By key: whether the take succeeded, or DISCARDED.

_DATASET_FILE = "dataset.json"


@dataclass(frozen=True)
class Parcel:
    """What one commit interval produced."""

    name: str
    batch: Batch
    verdicts: Verdicts


def spools_for(corpus: Location, root: Place | None) -> Path:
    """The folder in which every recorder of this corpus has its spool."""
    if root := root or os.environ.get("ROLLMILL_SPOOL"):
        return Path(root).expanduser().absolute() / checksum(os.fsencode(str(corpus)))
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rollmill", "spool")
    with contextlib.suppress(OSError):
        state.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(state, os.W_OK):  # Containers often have no home.
        state = Path(tempfile.gettempdir(), f"rollmill-spool-{os.getuid()}")
    return spools_for(corpus, state)


class Spool:
    """One recorder's folder, locked while that recorder, or the one that took it over, lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = Store(Location.parse(path))
        self._lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._lock)
            raise
        self._count = 0

    @classmethod
    def create(cls, folder: Path, name: str, metadata: Mapping[str, Any]) -> Spool:
        path = folder / unique_name()
        try:
            local.make_folder(path)
            spool = cls(path)
        except OSError as error:
            raise failures.explain(error, "make the recorder's spool", path) from error
        (spool.store.root / _DATASET_FILE).write(json.dumps({"name": name, "metadata": metadata}).encode())
        return spool

    @classmethod
    def abandoned(cls, folder: Path) -> Iterator[Spool]:
        """Take over the spools that no recorder holds. One without its first file is only just being made."""
        for described in sorted(folder.glob(f"*/{_DATASET_FILE}")):
            with contextlib.suppress(OSError):
                if described.stat().st_uid == os.getuid():
                    yield cls(described.parent)

    def dataset(self) -> tuple[str, dict[str, Any]]:
        described = json.loads((self.path / _DATASET_FILE).read_bytes())
        return described["name"], described["metadata"]

    def put(self, batch: Batch, verdicts: Verdicts) -> None:
        """Keep a batch whose shards are in `store`. It counts once its JSON file is there."""
        self._count += 1
        name = f"parcels/{self._count:010d}"
        rows = self.store.write(f"{name}.parquet", to_parquet(batch.rows))
        shards = [shard.to_row(0) for shard in batch.shards]
        described = {"rows": vars(rows), "shards": shards, "shapes": batch.shapes, "verdicts": verdicts}
        self.store.write(f"{name}.json", json.dumps(described).encode())

    def waiting(self) -> list[str]:
        return sorted(path.stem for path in self.path.glob("parcels/*.json"))

    def load(self, name: str) -> Parcel:
        described = json.loads((self.path / "parcels" / f"{name}.json").read_bytes())
        rows = from_parquet(self.store.read(FileRef(**described["rows"]))).cast(EPISODES.schema)
        batch = Batch(rows, [Shard.from_row(row) for row in described["shards"]], described["shapes"])
        return Parcel(name, batch, described["verdicts"])

    def remove(self, parcels: Sequence[Parcel]) -> None:
        for parcel in parcels:
            for suffix in (".json", ".parquet"):
                (self.path / "parcels" / (parcel.name + suffix)).unlink(missing_ok=True)
            for shard in parcel.batch.shards:
                shutil.rmtree(self.path / "shards" / shard.id, ignore_errors=True)

    def release(self) -> None:
        """Leave what is waiting to the next recorder."""
        if not self.waiting():
            shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)
