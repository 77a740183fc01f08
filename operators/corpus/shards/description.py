"""What the shard list says about one shard."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...codecs.chunk import Codec
from ...codecs.video import DepthScale
from ...model.schema import ColumnType
from ...records import StoredAs
from ..files.file_ref import FileRef, unique_name

TABLE, ARRAY, STACK = "table", "array", "stack"
EPISODES_FILE, STEPS_FILE = "episodes.parquet", "steps.parquet"


@dataclass(frozen=True)
class ColumnStorage:
    """How a column is kept. Episodes share a shard only if they agree on this."""

    type: ColumnType
    kind: str
    codec: Codec | None = None
    chunk: tuple[int, ...] | None = None
    depth: DepthScale | None = None  # For video that holds depth as codes.
    encoding: str | None = None  # For a column of the steps table, if one was chosen.

    def describe(self) -> StoredAs:
        """For reports."""
        stored: StoredAs = {"dtype": self.type.dtype, "shape": None, "codec": "parquet", "lossy": False, "chunk": None}
        if self.type.shape is not None:
            stored["shape"] = list(self.type.shape)
        if self.codec:
            stored["codec"] = str(self.codec)
            stored["lossy"] = self.codec.is_lossy
        if self.encoding:
            stored["codec"] += f":{self.encoding}"
        if self.chunk is not None:
            stored["chunk"] = list(self.chunk)
        return stored

    def to_plain(self) -> dict[str, Any]:
        plain = {**asdict(self.type), "kind": self.kind}
        if self.codec:
            plain["codec"] = asdict(self.codec)
        if self.chunk:
            plain["chunk"] = self.chunk
        if self.depth:
            plain["depth"] = asdict(self.depth)
        if self.encoding:
            plain["encoding"] = self.encoding
        return plain

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> ColumnStorage:
        shape = codec = chunk = depth = None
        if plain["shape"] is not None:
            shape = tuple(plain["shape"])
        if "codec" in plain:
            codec = Codec(**plain["codec"])
        if "chunk" in plain:
            chunk = tuple(plain["chunk"])
        if "depth" in plain:
            depth = DepthScale(**plain["depth"])
        return cls(ColumnType(plain["dtype"], shape), plain["kind"], codec, chunk, depth, plain.get("encoding"))


@dataclass(frozen=True)
class ShardColumn:
    storage: ColumnStorage
    bytes: int
    details: dict[str, Any]  # Whatever its kind of storage needs to read it, such as paths.

    @property
    def extra_rows(self) -> int | None:
        """The rows that every episode of the shard has beyond its steps. None where only the episode list tells."""
        return self.details.get("extra_rows")


def length_details(episodes: pa.Table, name: str) -> dict[str, int]:
    """What a column's details can say of its lengths in a shard's episode list, so that readers need not open that."""
    extra = pc.subtract(episodes[f"length:{name}"], episodes["num_steps"]).unique()
    if len(extra) > 1 or extra.null_count:
        return {}
    return {"extra_rows": extra[0].as_py()}


@dataclass(frozen=True)
class Shard:
    """A folder of immutable files that holds some episodes, with all that a reader must know of it."""

    id: str
    episodes: int
    columns: dict[str, ShardColumn]
    files: dict[str, FileRef]  # By path within the shard.
    footer: tuple[int, str]  # Size and checksum of the footer of steps.parquet, which pages' checksums leave out.
    fill: tuple[int, int]  # Bytes of data and of metadata, as the writer counted them towards a full shard.
    begun: float = math.inf  # Until it is committed: when a local disk got its first file, by that disk's clock.

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files.values())

    def under_new_id(self) -> Shard:
        """The same shard for another attempt to upload it.

        `gc` may be about to delete what an earlier attempt left, and would take a file written over that one too.
        """
        id = unique_name()
        files = {path: replace(file, path=f"shards/{id}/{path}") for path, file in self.files.items()}
        return replace(self, id=id, files=files)

    def to_row(self, dataset: int) -> dict[str, Any]:
        description = {
            "columns": {
                name: {**column.storage.to_plain(), "bytes": column.bytes, "details": column.details}
                for name, column in self.columns.items()
            },
            "files": {path: [file.size, file.checksum] for path, file in self.files.items()},
            "footer": self.footer,
            "fill": self.fill,
        }
        counts = {"episodes": self.episodes, "live": 0, "bytes": self.bytes}
        return {"id": self.id, "dataset": dataset, **counts, "description": json.dumps(description)}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Shard:
        description = json.loads(row["description"])
        columns = {
            name: ShardColumn(ColumnStorage.from_plain(plain), plain["bytes"], plain["details"])
            for name, plain in description["columns"].items()
        }
        files = {path: FileRef(f"shards/{row['id']}/{path}", *facts) for path, facts in description["files"].items()}
        return cls(row["id"], row["episodes"], columns, files, tuple(description["footer"]), tuple(description["fill"]))
