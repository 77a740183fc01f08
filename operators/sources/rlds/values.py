"""The features of one TFDS record as columns."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from ...codecs.chunk import Bytes
from ...codecs.pictures import decode_picture, picture_column, picture_kind
from ...containers.bands import SMALL_BYTES, text_if_possible
from ...containers.tfrecord.example import BYTES, FLOATS, INTEGERS, ExampleFeature
from ...errors import EpisodeError, SourceError
from ...model.columns import Array, Column, ColumnLike, LazyColumn, as_column
from ...model.schema import MAX_ROW_BYTES, TEXT, ColumnType
from .features import FeatureLeaf

_LUMA = np.array([0.299, 0.587, 0.114])


class RldsRecord:
    """A record's features, read as `features.json` declares them."""

    def __init__(self, features: Mapping[str, ExampleFeature]) -> None:
        self._features = features
        self._used: set[str] = set()

    def unused_keys(self) -> set[str]:
        return self._features.keys() - self._used

    def lacks(self, leaf: FeatureLeaf) -> bool:
        """Whether this is an optional feature that the record does without."""
        stored = [self._features.get(leaf.key + part) for part in ("", "/value", "/ragged_flat_values")]
        absent = leaf.optional and not any(stored)
        if absent:
            self._used.add(leaf.key)
        return absent

    def count(self, leaf: FeatureLeaf) -> int | None:
        """How many rows a feature has, if that can be told from it alone."""
        if leaf.unsupported or leaf.sequences > 1 or leaf.key not in self._features or self.lacks(leaf):
            return None
        if leaf.kind == "image" or leaf.encoding != "none":
            return len(self._features[leaf.key])
        if any(size <= 0 for size in leaf.shape):
            return None
        return len(self._features[leaf.key]) // math.prod(leaf.shape)

    def column(self, leaf: FeatureLeaf, rows: int) -> ColumnLike:
        """A feature's values. One that cannot be imported says so only when it is read, so that it can be dropped."""
        try:
            if leaf.unsupported:
                raise EpisodeError(f"Only tensors, text, labels and images are read, but {leaf.unsupported}.")
            if leaf.sequences > 1:
                values = self._nested(leaf, rows)
            else:
                values = self._items(leaf, leaf.key, rows)
            if isinstance(values, LazyColumn) and rows * values.type.row_bytes <= SMALL_BYTES:
                return np.asarray(values.read(0, rows))
            return values
        except EpisodeError as error:
            self._used.add(leaf.key)
            return _failing(rows, _fault(leaf, error))

    def _feature(self, key: str, kind: str, count: int | None = None) -> ExampleFeature:
        self._used.add(key)
        feature = self._features.get(key)
        if feature is None:
            raise EpisodeError(f"The record has no {key!r}.")
        if feature.kind not in (kind, None) or count not in (None, len(feature)):
            expected = kind if count is None else f"{count} {kind}"
            raise EpisodeError(f"Expected {expected} in {key!r}, found {len(feature)} {feature.kind or 'values'}.")
        return feature

    def _nested(self, leaf: FeatureLeaf, rows: int) -> ColumnLike:
        """Sequences within a step, each as long as the others."""
        outer: list[int] = []
        for level in range(leaf.sequences - 1):
            count = rows * math.prod(outer)
            lengths = self._feature(f"{leaf.key}/ragged_row_lengths_{level}", INTEGERS, count).numbers(0, count)
            if (lengths != lengths[:1]).any() or (lengths < 0).any():
                raise EpisodeError(f"Its length varies between steps, from {lengths.min()} to {lengths.max()}.")
            outer.append(int(lengths[0]) if count else 0)
        each = math.prod(outer)
        items = as_column(self._items(leaf, f"{leaf.key}/ragged_flat_values", rows * each))
        shape = (*outer, *(items.type.shape or ()))

        def read(start: int, stop: int) -> Array:
            return np.asarray(items.read(start * each, stop * each)).reshape(stop - start, *shape)

        return LazyColumn(ColumnType(items.type.dtype, shape), rows, read)

    def _items(self, leaf: FeatureLeaf, key: str, count: int) -> ColumnLike:
        if leaf.kind == "image":
            return _images(leaf, self._feature(key, BYTES, count))
        if leaf.encoding != "none":
            return self._encoded(leaf, key, count)
        kind = INTEGERS
        if leaf.dtype == TEXT:
            kind = BYTES
        elif leaf.dtype.startswith("float"):
            kind = FLOATS
        feature = self._feature(key, kind)
        shape = _resolved(leaf.shape, len(feature) // max(1, count))
        each = math.prod(shape)
        if count * each != len(feature):
            raise EpisodeError(f"Expected {count} rows of the shape {leaf.shape}, found {len(feature)} values.")
        if kind == BYTES:
            strings = np.array([bytes(string) for string in feature.strings(0, len(feature))], object)
            return text_if_possible(strings.reshape(count, *shape))

        def read(start: int, stop: int) -> Array:
            numbers = feature.numbers(start * each, stop * each)
            return numbers.astype(leaf.dtype, copy=False).reshape(stop - start, *shape)

        return LazyColumn(ColumnType(leaf.dtype, shape), count, read)

    def _encoded(self, leaf: FeatureLeaf, key: str, count: int) -> Column:
        """A byte string for each item."""
        if leaf.dtype == TEXT:
            raise EpisodeError("Text with an encoding is not read.")
        dtype, shape = np.dtype(leaf.dtype).newbyteorder("<"), leaf.shape
        if shape.count(-1) > 1:
            sizes = self._feature(f"{key}/shape", INTEGERS, count * len(shape)).numbers(0, count * len(shape))
            shapes, key = sizes.reshape(count, len(shape)), f"{key}/value"
            if (shapes != shapes[:1]).any() or (shapes < 0).any():
                raise EpisodeError("Its shape varies between steps.")
            if count:
                shape = tuple(shapes[0].tolist())
        strings = self._feature(key, BYTES, count)
        if -1 in shape:
            item_bytes = 0
            if count:
                item_bytes = len(_inflated(leaf, strings.strings(0, 1)[0], MAX_ROW_BYTES))
            shape = _resolved(shape, item_bytes // dtype.itemsize)
        type = ColumnType(leaf.dtype, shape)

        def item(string: Bytes) -> Array:
            raw = _inflated(leaf, string, type.row_bytes)
            if len(raw) != type.row_bytes:
                raise EpisodeError(f"Expected {type.row_bytes} bytes in each step for {type}, but they vary or differ.")
            return np.frombuffer(raw, dtype).reshape(shape)

        return _by_item(leaf, type, strings, item)


def _fault(leaf: FeatureLeaf, error: Exception) -> str:
    return f"The feature {leaf.key!r} cannot be imported. {error} Drop its column, or skip the episode."


def _failing(rows: int, message: str) -> Column:
    def read(start: int, stop: int) -> Array:
        raise SourceError(message)

    return LazyColumn(ColumnType("uint8", ()), rows, read)


def _resolved(shape: tuple[int, ...], values: int) -> tuple[int, ...]:
    """A shape with its unknown size worked out from the values in one item."""
    known = math.prod(size for size in shape if size >= 0)
    if values and shape.count(-1) > 1:
        raise EpisodeError(f"The shape {shape} has several unknown sizes, and the record does not give them.")
    return tuple(values // max(1, known) if size < 0 else size for size in shape)


def _inflated(leaf: FeatureLeaf, string: Bytes, limit: int) -> Bytes:
    if leaf.encoding != "zlib":
        return string
    stream = zlib.decompressobj()
    try:
        raw = stream.decompress(string, limit + 1)
    except zlib.error as error:
        raise EpisodeError(f"It does not decompress ({error}).") from error
    if not stream.eof:
        raise EpisodeError(f"A step's bytes are cut short, or decompress to more than {limit:,}.")
    return raw


def _by_item(leaf: FeatureLeaf, type: ColumnType, strings: ExampleFeature, item: Callable[[Bytes], Array]) -> Column:
    def read(start: int, stop: int) -> Array:
        rows = np.empty((stop - start, *(type.shape or ())), type.numpy_dtype)
        try:
            for row, string in enumerate(strings.strings(start, stop)):
                rows[row] = item(string)
        except EpisodeError as error:
            raise SourceError(_fault(leaf, error)) from error
        return rows

    return LazyColumn(type, len(strings), read)


def _images(leaf: FeatureLeaf, files: ExampleFeature) -> ColumnLike:
    if not len(files):
        return np.empty((0, *(max(0, size) for size in leaf.shape)), leaf.dtype)
    if leaf.dtype == "uint8" and all(picture_kind(head) == "jpeg" for head in files.strings(0, len(files), 8)):
        copied = picture_column(len(files), files.strings, channel_axis=True)
        if _fits(copied.type.shape or (), leaf.shape):
            return copied
    type = ColumnType(leaf.dtype, _pixels(leaf, files.strings(0, 1)[0]).shape)

    def item(file: Bytes) -> Array:
        pixels = _pixels(leaf, file)
        if pixels.shape != type.shape:
            raise EpisodeError(f"Its size varies between steps: {type.shape}, then {pixels.shape}.")
        return pixels

    return _by_item(leaf, type, files, item)


def _fits(shape: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    return all(wanted in (size, -1) for size, wanted in zip(shape, declared, strict=True))


def _with_channels(pixels: Array, wanted: int) -> Array:
    """Between grey, grey with alpha, RGB and RGBA, which have one to four channels."""
    found = pixels.shape[2]
    colour = pixels[..., :1]
    if found >= 3:
        colour = pixels[..., :3]
    if wanted >= 3:
        colour = np.broadcast_to(colour, (*pixels.shape[:2], 3))
    elif found >= 3:
        colour = np.rint(colour @ _LUMA).astype(pixels.dtype)[..., None]
    if wanted in (1, 3):
        return colour.copy()
    alpha = pixels[..., -1:]
    if found in (1, 3):
        alpha = np.full_like(alpha, np.iinfo(pixels.dtype).max)
    return np.concatenate([colour, alpha], axis=2)


def _pixels(leaf: FeatureLeaf, file: Bytes) -> Array:
    """A picture with the declared channels, which a ready-made file need not have."""
    pixels = np.atleast_3d(decode_picture(file, "A frame"))
    found, wanted = pixels.shape[2], leaf.shape[2]
    if leaf.dtype == "float32" and pixels.dtype == np.uint8 and found == 4:
        pixels = np.ascontiguousarray(pixels).view("<f4")
    elif wanted in (1, 2, 3, 4) and wanted != found and pixels.dtype.kind == "u":
        pixels = _with_channels(pixels, wanted)
    if pixels.dtype != leaf.dtype or not _fits(pixels.shape, leaf.shape):
        raise EpisodeError(f"Expected pictures of {leaf.dtype} {leaf.shape}, found {pixels.dtype} {pixels.shape}.")
    return pixels
