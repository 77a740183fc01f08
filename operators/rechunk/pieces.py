"""The work of one task. Each new file belongs to one piece, which leaves a mark with the sizes when it is done."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..containers.zarr import codecs as zarr_codecs
from ..containers.zarr import coding, grid
from ..containers.zarr.array import ZarrArray
from ..containers.zarr.chunks import SMALLEST_FETCH
from ..containers.zarr.grid import Box, Region, Shape
from ..containers.zarr.store import ZarrStore
from ..errors import SourceError, describe
from ..model.columns import Array
from ..storage import FileInfo, Location
from ..storage.read_ahead import LookAhead
from .files import PART_BYTES, Sizes, copy_large_file, read_parts
from .output import Output
from .reader import BlockReader

BLOCK_BYTES = 128 * 2**20
PIECE_BYTES = 128 * 2**20
_FILES_PER_PIECE = 4096


def block_shape(old: ZarrArray, new: ZarrArray) -> Shape:
    """What is put together in memory: whole new files, enough for one old chunk if that fits."""
    return grid.covering(old.shape, new.file_shape, old.chunks, max(1, BLOCK_BYTES // old.item_bytes))


@dataclass(frozen=True, eq=False)
class Recode:
    """Writing an array of a store again, into the folder `target`."""

    source: Location
    info: FileInfo
    old: ZarrArray
    new: ZarrArray
    target: Location
    marks: Location
    check: bool  # Whether each file is read back, decoded and compared.
    confirm: Callable[[], None] | None  # Raises once the old chunks may have been replaced.

    @cached_property
    def piece_shape(self) -> Shape:
        most_values = _FILES_PER_PIECE * min(math.prod(self.old.file_shape), math.prod(self.new.file_shape))
        most_values = min(most_values, PIECE_BYTES // self.old.item_bytes)
        return grid.grown(self.old.shape, block_shape(self.old, self.new), most_values)

    def pieces(self, stored: Mapping[str, int]) -> Iterator[ArrayPiece]:
        """Those that hold any of the old files in `stored`."""
        if not stored:
            return
        old = self.old
        for number, box in enumerate(grid.tiles(grid.whole(old.shape), self.piece_shape)):
            keys = map(old.key, grid.places(box, old.file_shape))
            present = {key: stored[key] for key in keys if key in stored}
            if present:
                yield ArrayPiece(self, self.marks / str(number), box, present)


@dataclass(frozen=True, eq=False)
class ArrayPiece:
    """A box of an array to write in new chunks. `stored` has the old files that overlap it."""

    recode: Recode
    mark: Location
    box: Box
    stored: Sizes

    def __str__(self) -> str:
        return f"{self.recode.source / self.recode.old.path}[{', '.join(f'{a}:{b}' for a, b in self.box)}]"

    @property
    def bytes(self) -> int:
        return grid.volume(self.box) * self.recode.old.item_bytes

    def run(self) -> Sizes:
        recode, new = self.recode, self.recode.new
        shape = block_shape(recode.old, new)
        blocks, buffer = list(grid.tiles(self.box, shape)), np.empty(shape, new.dtype)
        with (
            ZarrStore.open(recode.source, recode.info) as store,
            Output(recode.target, read_back=recode.check, confirm=recode.confirm) as output,
        ):
            reader, writer = BlockReader(store, recode.old, self.stored, blocks), _BlockWriter(recode, output)
            for block in blocks:
                for axis, (start, stop) in enumerate(block):
                    if stop - start < shape[axis]:
                        buffer[*[slice(None)] * axis, stop - start :] = new.fill
                writer.write(block, buffer, reader.fill(block, buffer))
        self.mark.write(json.dumps(output.sizes).encode())
        return output.sizes


class _BlockWriter:
    """Encodes blocks of values as the files of the new array."""

    def __init__(self, recode: Recode, output: Output) -> None:
        self._array, self._output = recode.new, output
        self._where = recode.source / recode.old.path
        self._coder = coding.ChunkCoder(recode.new)
        # A filter such as a delta of floats can round differently in other chunks.
        self._check = recode.check or any(config["id"] in zarr_codecs.VALUE_FILTERS for config in recode.new.codecs)
        self._cells = [within for _, _, within in grid.overlaps(grid.whole(recode.new.file_shape), recode.new.chunks)]

    def write(self, block: Box, values: Array, present: list[Region] | None) -> None:
        """Chunks that lie wholly outside the parts that are `present` stay absent."""
        array = self._array
        wanted = np.zeros(grid.counts(values.shape, array.chunks), bool)
        if present is None:
            present = [tuple(slice(0, stop - start) for start, stop in block)]
        for part in present:
            wanted[tuple(slice(s.start // n, -(-s.stop // n)) for s, n in zip(part, array.chunks, strict=True))] = True
        per_file = grid.counts(array.file_shape, array.chunks)
        for place, _, within in grid.overlaps(block, array.file_shape):
            corner = [part.start // size for part, size in zip(within, array.file_shape, strict=True)]
            flags = wanted[*_cell(corner, per_file), ...].ravel().tolist()
            if any(flags):
                file = values[*_cell(corner, array.file_shape), ...]
                chunks = [file[*cell, ...] if flag else None for cell, flag in zip(self._cells, flags, strict=True)]
                self._write_file(array.key(place), chunks)

    def _write_file(self, key: str, chunks: list[Array | None]) -> None:
        try:
            data = coding.pack(self._array, [None if chunk is None else self._coder.encode(chunk) for chunk in chunks])
            is_true = not self._check or self._decodes_to(data, chunks)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own kinds.
            raise SourceError(
                f"{self._where}: its codecs cannot encode the new chunk {key} ({describe(error)}). {_LEAVE}",
                file=self._where,
            ) from error
        if not is_true:
            raise SourceError(
                f"{self._where}: its filters would change values in the new chunk {key}. {_LEAVE}", file=self._where
            )
        self._output.put(key, data)

    def _decodes_to(self, data: bytes, chunks: list[Array | None]) -> bool:
        for chunk, encoded in zip(chunks, coding.unpack(self._array, data), strict=True):
            if chunk is None or encoded is None:
                is_same = chunk is None and encoded is None
            else:
                is_same = coding.same_values(chunk, self._coder.decode(encoded))
            if not is_same:
                return False
        return True


_LEAVE = "The array was not changed. Keep its grid with --chunks PATH=keep, or name only others with --array."


def _cell(corner: list[int], shape: Shape) -> Region:
    return tuple(slice(at * size, (at + 1) * size) for at, size in zip(corner, shape, strict=True))


@dataclass(frozen=True, eq=False)
class CopyPiece:
    """Files that go to the destination as they are."""

    source: Location
    info: FileInfo
    target: Location
    mark: Location
    stored: Sizes
    check: bool

    def __str__(self) -> str:
        return f"{len(self.stored)} files of {self.source}, from {next(iter(self.stored))}"

    @property
    def bytes(self) -> int:
        return sum(self.stored.values())

    def run(self) -> Sizes:
        with ZarrStore.open(self.source, self.info) as store, Output(self.target, read_back=self.check) as output:
            small = {key: max(size, SMALLEST_FETCH) for key, size in self.stored.items() if size <= PART_BYTES}
            ahead = LookAhead(small, store.prefetch)
            for key, size in self.stored.items():
                if key in small:
                    ahead.reach(key)
                    output.put(key, b"".join(read_parts(store, key, size)))
                else:
                    copy_large_file(store, key, size, self.target / key)
        self.mark.write(json.dumps(self.stored).encode())
        return self.stored


def copy_pieces(store: ZarrStore, files: Sizes, target: Location, marks: Location, check: bool) -> Iterator[CopyPiece]:
    """A mark is named by its piece's number, so a stopped job resumes only if these fall as they did."""
    runs: list[Sizes] = []
    size = 0
    for key in sorted(files):
        if not runs or size >= PIECE_BYTES or len(runs[-1]) >= _FILES_PER_PIECE:
            runs.append({})
            size = 0
        runs[-1][key] = files[key]
        size += files[key]
    return (CopyPiece(store.location, store.info, target, marks / str(n), run, check) for n, run in enumerate(runs))
