"""A mix's output columns: where each part has them, and the one form that they take."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..corpus.reading.placements import Placements
from ..errors import UsageError
from ..model.columns import Array
from ..model.patterns import ALL, matches, rule_for
from ..model.schema import ColumnType, is_under
from ..options import listed, whole_number
from ..training.collation import PRESENT
from ..training.fitting import check_mode
from ..training.sampling.windows import checked_first, checked_offsets
from ..transforms import resample
from .elements import Elements, width_of
from .options import MixSettings, check_by_column

MASK = "mask"
_LARGEST_SIDE, _LARGEST_WIDTH = 2**14, 2**24


class OwnColumn:
    """An output column as one part has it: a camera, or numbers from one or more stored columns side by side."""

    def __init__(self, placements: Placements, given: object) -> None:
        self.pieces = [Elements.parse(text, partial(_stored_type, placements)) for text in listed(given)]
        self.has_gaps = any(placements.holding(piece.column).has_gaps for piece in self.pieces)
        only = self.pieces[0]
        self.type, shape = only.type, only.type.shape or ()
        is_whole = len(self.pieces) == 1 and only.chosen is None
        if not is_whole:
            dtype = np.result_type(*(piece.type.numpy_dtype for piece in self.pieces))
            self.type = ColumnType.of(dtype, [sum(piece.width for piece in self.pieces)])
        self._has_channels_first = self.type.is_frame and not self.type.is_picture
        if self._has_channels_first:
            self.type = ColumnType(self.type.dtype, shape[1:] + shape[:1])
        is_small_picture = is_whole and self.type.dtype == "uint8" and shape[2:] == (3,)
        self.is_camera = self.type.is_picture or is_small_picture
        self._method = resample.nearest
        is_float_colour = self.type.numpy_dtype.kind == "f" and (self.type.shape or ())[2:] in ((3,), (4,))
        if self.is_camera and (is_float_colour or placements.holds_brightness(only.column, self.type)):
            self._method = resample.blend

    def is_stored_as(self, type: ColumnType) -> bool:
        """Whether it is one whole stored column, of this type."""
        return len(self.pieces) == 1 and self.pieces[0].chosen is None and self.pieces[0].type == type

    def numbers(self, stored: Mapping[str, Array]) -> Array:
        """Its flat rows, from those of the stored columns. A gap is NaN."""
        taken = [piece.take(stored[piece.column]) for piece in self.pieces]
        if self.has_gaps:
            taken = [np.ma.filled(each.astype(as_float(each.dtype)), np.nan) for each in taken]
        return np.concatenate(taken, axis=-1)

    def pictures(self, frames: Array, shape: tuple[int, ...]) -> Array:
        """Stored frames, one after another, in this shape."""
        if self._has_channels_first:
            frames = np.moveaxis(frames, 1, -1)
        if frames.shape[1:] == shape:
            return frames
        resized = resample.with_padding(frames.reshape(*frames.shape[:3], -1), shape[0], shape[1], self._method)
        return resized.reshape(-1, *shape)


def as_float(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return np.result_type(dtype, np.float32)


def _stored_type(placements: Placements, name: str) -> ColumnType:
    found = placements.matching([name])
    if found != [name]:
        raise UsageError(f"{name!r} is no single column. To join several, list them, as in {found[:8]}.")
    type = placements.types(found)[name]
    if not type.is_numeric:
        raise UsageError(f"{name!r} is {type}, and a mix takes pictures and numbers of one shape. Leave it out.")
    return type


@dataclass(frozen=True)
class OutputColumn:
    """An output column as every sample has it, apart from its dtype."""

    shape: tuple[int, ...]  # Of a row.
    rows: tuple[int, ...]  # Counted from the window's start.
    has_offsets: bool
    is_camera: bool
    is_padded: bool
    mode: str | None  # Of normalising.


def output_columns(
    names: Collection[str], parts: Mapping[str, Mapping[str, OwnColumn]], settings: MixSettings
) -> dict[str, OutputColumn]:
    """What the settings make of the parts' columns. Parts that cannot be brought to one form are refused."""
    holders = {name: {part: own[name] for part, own in parts.items() if name in own} for name in names}
    cameras = [name for name in names if all(own.is_camera for own in holders[name].values())]
    vectors = [name for name in names if name not in cameras]
    horizon = whole_number("horizon", settings.horizon, 1)
    first, offsets = checked_first(settings.first), checked_offsets(settings.offsets)
    widths, sizes, modes = _widths(settings), _sizes(settings), _modes(settings)
    _check_patterns("first", first, names, "columns")
    _check_patterns("offsets", offsets, names, "columns")
    _check_patterns("widths", widths, vectors, "vectors")
    _check_patterns("normalize", modes, vectors, "vectors")
    _check_patterns("image_size", sizes, cameras, "cameras")
    outputs = {}
    for name in names:
        if name in ("dataset", "instruction", *settings.fields) or is_under(name, MASK) or name.startswith(PRESENT):
            raise UsageError(f"A sample has {name!r} for another purpose. Give the output column another name.")
        mode, width = None, None
        if name in cameras:
            shape = _camera_shape(name, holders[name], rule_for(name, sizes))
        else:
            mode, width = rule_for(name, modes), rule_for(name, widths)
            shape = _vector_shape(name, holders[name], parts, width)
        picked = rule_for(name, offsets)
        rows = picked or range(min(rule_for(name, first) or horizon, horizon))
        outputs[name] = OutputColumn(shape, tuple(rows), bool(picked), name in cameras, bool(width), mode)
    return outputs


def _camera_shape(name: str, holders: Mapping[str, OwnColumn], size: tuple[int, ...] | None) -> tuple[int, ...]:
    if not holders and size:
        return (*size, 3)
    if not holders:
        raise UsageError(f"No part has {name!r}. If it is a camera that all lack, give its size in image_size=.")
    shapes = {own.type.shape or () for own in holders.values()}
    if len({shape[2:] for shape in shapes}) > 1 or len({own.type.dtype for own in holders.values()}) > 1:
        raise UsageError(f"{_types(name, holders)}. Pictures of another dtype or channels need an output of their own.")
    if size:
        return size + shapes.pop()[2:]
    if len(shapes) > 1:
        raise UsageError(f"{_types(name, holders)}. Give one size, as in image_size=(224, 224).")
    return shapes.pop()


def _vector_shape(
    name: str, holders: Mapping[str, OwnColumn], parts: Iterable[str], width: int | None
) -> tuple[int, ...]:
    if any(own.is_camera for own in holders.values()):
        raise UsageError(f"{_types(name, holders)}. Pictures and vectors cannot share an output column.")
    for part in parts:
        if part not in holders:
            raise UsageError(
                f"Part {part!r} lacks {name!r}, which part {next(iter(holders))!r} has. Only a camera may be absent: "
                "add it to that part's columns=, or leave it out of all."
            )
        if width and width_of(holders[part].type) > width:
            raise UsageError(
                f"Part {part!r} has {width_of(holders[part].type)} numbers in {name!r}, and widths= allows {width}. "
                f"Raise the width, or take some of them, as in '{holders[part].pieces[0].column}[:{width}]'."
            )
    if width:
        return (width,)
    shapes = {own.type.shape or () for own in holders.values()}
    if len(shapes) > 1:
        widest = max(width_of(own.type) for own in holders.values())
        raise UsageError(f"{_types(name, holders)}. Pad them to one width, as in widths={{{name!r}: {widest}}}.")
    return shapes.pop()


def _types(name: str, holders: Mapping[str, OwnColumn]) -> str:
    return f"{name!r} is " + ", ".join(f"{own.type} in part {part!r}" for part, own in holders.items())


def _check_patterns(option: str, patterns: Iterable[str], names: Collection[str], kind: str) -> None:
    for pattern in patterns:
        if pattern != ALL and not any(matches(name, pattern) for name in names):
            raise UsageError(f"{option}= names {pattern!r}, which is none of the output {kind}: {', '.join(names)}.")


def _widths(settings: MixSettings) -> dict[str, int]:
    check_by_column("widths", settings.widths)
    given = settings.widths or {}
    return {name: whole_number(f"widths[{name!r}]", width, 1, _LARGEST_WIDTH) for name, width in given.items()}


def _sizes(settings: MixSettings) -> dict[str, tuple[int, ...]]:
    given = settings.image_size
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        given = {ALL: given}
    check_by_column("image_size", given)
    sizes = {}
    for pattern, size in given.items():
        if len(listed(size)) != 2:
            raise UsageError(f"Expected image_size= as (height, width), or that by camera; found {size!r:.80}.")
        sizes[pattern] = tuple(whole_number("image_size", side, 1, _LARGEST_SIDE) for side in size)
    return sizes


def _modes(settings: MixSettings) -> Mapping[str, str]:
    modes = settings.normalize or {}
    if isinstance(modes, str):
        modes = {ALL: modes}
    check_by_column("normalize", modes)
    for mode in modes.values():
        check_mode(mode)
    return modes
