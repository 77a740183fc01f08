"""What the exports to a Zarr 2 group share. Each chunk has one writer, so they run in parallel."""

from __future__ import annotations

import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from ..codecs.chunk import DELTA, Bytes, Codec, can_be_lossy, zarr_2_compressor
from ..codecs.encoded import EncodedColumn, Grid
from ..containers.zarr.array import ZarrArray
from ..containers.zarr.grid import places
from ..corpus.comparing.distortion import Distortion
from ..corpus.shards.layout import DEFAULT_CHUNK_BYTES, LOSSLESS, check_axes, chunk_for
from ..errors import UsageError
from ..model.columns import Array, Column, as_column, concatenate
from ..model.patterns import rule_for
from ..model.schema import ColumnType
from ..storage import Location
from ..storage.location import in_parallel
from ..storage.zips import pack_zip
from .contents import Notes
from .target import Target, Written

_PIECE_BYTES = 128 * 2**20
_PICTURE_CODEC_COST = 8  # How many times longer than a compressor it takes.
_COPIED_CODECS = ("jpeg2000", "jpegxl")  # Those that the trainers register.
_GROUP = b'{"zarr_format": 2}'


@dataclass(frozen=True)
class PlannedArray:
    """How a column is to be written as an array."""

    type: ColumnType
    rows: int
    chunk: tuple[int, ...]
    codec: Codec

    @property
    def grid(self) -> Grid:
        return Grid(self.type, self.chunk)

    def keys(self, start: int, stop: int) -> list[str]:
        """The names of the chunks of rows `start:stop`, in the order of `Grid.encode`."""
        shape = (self.rows, *(self.type.shape or ()))
        array = ZarrArray("", shape, self.chunk, np.zeros((), self.type.numpy_dtype), (), tuple(range(len(shape))))
        return [array.key(place) for place in places(array.box(start, stop), array.chunks)]

    def describe(self) -> bytes:
        dtype = self.type.numpy_dtype
        metadata = {
            "zarr_format": 2,
            "shape": [self.rows, *(self.type.shape or ())],
            "chunks": self.chunk,
            "dtype": dtype.str,
            "compressor": zarr_2_compressor(self.codec),
            "fill_value": np.zeros((), dtype).item(),
            "filters": None,
            "order": "C",
        }
        return json.dumps(metadata).encode()


class ZarrTarget(Target):
    """A folder, or a zip if the destination's name ends so. A zip is packed from the scratch folder."""

    unit = "rows"
    takes: ClassVar[tuple[str, ...]] = ("images", "compression", "chunk_size", "chunks")
    entries = ("data", "meta", ".zattrs", ".zgroup")
    last_file = ".zgroup"

    arrays: dict[str, PlannedArray]  # Those that workers write, by path.

    @classmethod
    def is_one_file(cls, destination: Location) -> bool:
        return destination.name.lower().endswith(".zip")

    @property
    def _folder(self) -> Location:
        if self.is_one_file(self.places.final):
            return self.places.scratch
        return self.destination

    @abstractmethod
    def rows(self, path: str, start: int, stop: int, notes: Notes) -> Sequence[Column]:
        """Rows `start:stop` of an array, in parts."""

    @abstractmethod
    def small_arrays(self) -> dict[str, Array]:
        """The arrays of `meta/`, which the driver writes."""

    def plan_array(self, column: str, type: ColumnType, rows: int) -> PlannedArray:
        layout, shape, facts = self.options.layout, type.shape or (), self.contents.columns.get(column)
        asked = rule_for(column, layout.images)
        if asked and asked.name not in (LOSSLESS, "jpeg2000"):
            raise UsageError(f"This format takes --images lossless or jpeg2000[:LEVEL]; found {asked}.")
        if facts and facts.type == type and facts.is_encoded_as(*_COPIED_CODECS):
            codec, *others = {storage.codec for storage in facts.storages}
            if codec and codec.is_lossy and not others and (asked is None or codec.satisfies(asked)):
                return PlannedArray(type, rows, (1, *shape), codec)
        if (
            asked
            and asked.name != LOSSLESS
            and can_be_lossy(type)
            and (column in layout.images or not self.contents.must_stay_exact(column, type))
        ):
            return PlannedArray(type, rows, (1, *shape), asked.with_defaults())
        check_axes(column, (rows, *shape), layout.chunks)
        rule = rule_for(column, layout.chunk_rules)
        if rule is None:
            rule = DEFAULT_CHUNK_BYTES
            if type.is_picture:
                rule = type.row_bytes
        length, *row = chunk_for(rule, shape, type.numpy_dtype.itemsize)
        chunk = (min(length, rows), *row)
        compressor = rule_for(column, layout.compression) or Codec("zstd")
        if compressor.name == DELTA:
            raise UsageError(f"This format takes --compression zstd, blosc, lz4 or none; found {compressor}.")
        return PlannedArray(type, rows, chunk, compressor.with_defaults())

    def pieces(self) -> Sequence[tuple[str, int, int]]:
        self.total = sum(array.rows for array in self.arrays.values())
        self.bytes, pieces = 0, []
        for path, array in self.arrays.items():
            row_cost = array.type.row_bytes
            if not array.codec.is_compressor:
                row_cost *= _PICTURE_CODEC_COST
            self.bytes += array.rows * row_cost
            step = array.chunk[0] * max(1, _PIECE_BYTES // max(1, array.chunk[0] * row_cost))
            pieces += [(path, start, min(start + step, array.rows)) for start in range(0, array.rows, step)]
        return pieces

    def write(self, piece: tuple[str, int, int]) -> Written:
        path, first, stop = piece
        array, written = self.arrays[path], Written(stop - first)
        parts = self.rows(path, first, stop, written.notes)
        copies = all(isinstance(p, EncodedColumn) and p.codec == array.codec and p.codec.is_lossy for p in parts)
        if not copies:
            parts = [concatenate(parts)]
        for column in parts:
            for start, end in column.spans(array.chunk[0]):
                chunks: Sequence[Bytes]
                if isinstance(column, EncodedColumn):
                    chunks = column.chunks(start, end)
                else:
                    rows = np.asarray(column.read(start, end))
                    chunks = list(array.grid.encode(array.codec, rows))
                    if array.codec.is_lossy and not written.details:
                        sample = Distortion.between(rows[:1], array.grid.decode(array.codec, chunks[:1]))
                        written.details = path, asdict(sample)
                self._write_files(path, dict(zip(array.keys(first + start, first + end), chunks, strict=True)))
            first += len(column)
        return written

    def _write_files(self, path: str, files: dict[str, Bytes]) -> None:
        in_parallel(lambda name: (self._folder / path / name).write(bytes(files[name])), files)

    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        arrays = dict(self.arrays)
        for path, values in self.small_arrays().items():
            arrays[path] = array = PlannedArray(as_column(values).type, len(values), values.shape, Codec("none"))
            self._write_files(path, {array.keys(0, len(values))[0]: values.tobytes()})
        attributes = {key: value for key, value in self.contents.metadata.items() if key != "arrays"}
        described = {f"{path}/.zarray": array.describe() for path, array in arrays.items()}
        described |= {"data/.zgroup": _GROUP, "meta/.zgroup": _GROUP, ".zattrs": json.dumps(attributes).encode()}
        self._write_files(".", dict(described))
        for path in self.arrays:
            samples = [Distortion(**each.details[1]) for each in written if each.details and each.details[0] == path]
            if samples:
                quality = sum(samples, Distortion()).to_plain()
                notes.changed[path] = f"{self.arrays[path].codec}, PSNR {quality['psnr']} dB on {len(samples)} frames"
        (self._folder / self.last_file).write(_GROUP)
        if self.is_one_file(self.places.final):
            sizes = {name: len(data) for name, data in ({self.last_file: _GROUP} | described).items()}
            for path, array in arrays.items():
                size = math.prod(array.chunk) * array.type.numpy_dtype.itemsize
                sizes |= {f"{path}/{key}": size for key in array.keys(0, array.rows)}
            pack_zip(self._folder, sizes.items(), self.destination)

    def pause(self, details: list[Any]) -> list[Any]:
        return details
