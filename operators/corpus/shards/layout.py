"""Where and how a writer stores each column."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, TypeAlias, TypeVar

from ...codecs.chunk import COMPRESSORS, DELTA, VIDEO, Codec, can_be_lossy
from ...codecs.encoded import EncodedColumn
from ...codecs.stacks import StackColumn, Stacking
from ...codecs.video import VideoColumn, can_encode
from ...errors import UsageError
from ...model.columns import Column
from ...model.patterns import ALL, matches, parse_rules, rule_for
from ...model.roles import Roles
from ...model.schema import MAX_ROW_BYTES, ColumnType
from ...options import OptionGroup, is_whole_number
from ...options.layout import LayoutOptions
from ...units import counted, parse_size
from .choices import KEPT_UNDER, LayoutChoice, is_choice
from .description import ARRAY, STACK, TABLE, ColumnStorage

T = TypeVar("T")
ChunkRule: TypeAlias = int | tuple[int, ...]  # A size in bytes, or lengths along the first axes.

LOSSLESS = "lossless"
DEFAULT_CHUNK_BYTES = 2_000_000
_LARGEST_TABLE_ROW = 4096
_LARGEST_CHUNK_BYTES = MAX_ROW_BYTES  # Each episode's last chunk is padded in memory.
# A stack repeats all but one frame of the row before. The compressor stores those once if they share a chunk, and lie
# no further apart than it looks back.
_STACKS_PER_CHUNK, _STACK_CHUNK_BYTES, _LARGEST_STACK = 32, 16 * 2**20, 2 * 2**20


def parse_chunks(chunks: str | int | Sequence[int]) -> tuple[int, ...]:
    """Lengths along the first axes, such as `64` or `1,96,96`. The other axes stay whole."""
    if isinstance(chunks, Iterable) and not isinstance(chunks, str):
        lengths = list(map(str, chunks))
    else:
        lengths = str(chunks).replace("x", ",").split(",")
    if not lengths or not all(length.strip().isdecimal() and int(length) for length in lengths):
        raise UsageError(f"Expected chunk lengths above zero such as 64 or 1,96,96; found {chunks!r}.")
    return tuple(map(int, lengths))


def check_one_way(ways: Mapping[str, Iterable[str]]) -> None:
    """Refuse a pattern that is given to two of the options that choose chunks. `ways` has each option's patterns."""
    flags: dict[str, str] = {}
    for option, patterns in ways.items():
        flag = "--" + option.replace("_", "-")
        for pattern in patterns:
            if flags.setdefault(pattern, flag) != flag:
                raise UsageError(f"Give only one of {flags[pattern]} and {flag} for {pattern!r}.")


def check_axes(name: str, shape: tuple[int, ...], rules: Mapping[str, object]) -> None:
    """Refuse more chunk lengths than an array has axes, if they were given for it by name."""
    lengths = rules.get(name)
    if isinstance(lengths, tuple) and len(lengths) > len(shape):
        raise UsageError(f"{name!r} has the shape {shape}, with fewer axes than the chunks {lengths}.")


def chunk_for(rule: ChunkRule, row_shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """The chunk that a rule asks for. It never exceeds a row's shape, and axes without a length stay whole."""
    row_shape = tuple(max(1, size) for size in row_shape)
    if isinstance(rule, tuple):
        return (rule[0], *map(min, rule[1:], row_shape), *row_shape[len(rule) - 1 :])
    return fit_chunk(row_shape, itemsize, rule)


def fit_chunk(row_shape: tuple[int, ...], itemsize: int, target: int) -> tuple[int, ...]:
    """A chunk of about `target` bytes. Time is cut first, and further axes only when one row is too large."""
    for axis in range(len(row_shape) + 1):
        length = target // max(1, itemsize * math.prod(row_shape[axis:]))
        if length:
            return (*[1] * axis, length, *row_shape[axis:])
    return (1,) * (len(row_shape) + 1)


def _parse_row_group_size(rows: int) -> int:
    if not is_whole_number(rows, 1):
        raise UsageError(f"Expected a row-group size of one row or more, found {rows!r}.")
    return int(rows)


# What reads each field of `Layout` from an option or a snapshot. For a dict, it reads one pattern's value.
PARSERS: dict[str, Callable[[Any], Any]] = {
    "shard_size": parse_size,
    "row_group_size": _parse_row_group_size,
    "images": lambda text: Codec.parse(str(text), (LOSSLESS, "jpeg", "jpeg2000", VIDEO)),
    "raw_images": lambda text: Codec.parse(str(text), (LOSSLESS, VIDEO)),
    "compression": lambda text: Codec.parse(str(text), (*COMPRESSORS, DELTA)),
    "chunk_size": parse_size,
    "chunks": parse_chunks,
}


class _HasLayout(Protocol):
    @property
    def layout(self) -> Mapping[str, Any]: ...

    @property
    def format_version(self) -> int: ...


@dataclass(frozen=True)
class Layout:
    """Decides how each column is stored. It has a field for each of `LayoutOptions`; a dict has a value by pattern."""

    shard_size: int = 256_000_000
    row_group_size: int | None = None  # Rows. By default a row group holds about 2 MB.
    images: dict[str, Codec] = field(default_factory=dict)
    raw_images: dict[str, Codec] = field(default_factory=dict)  # Lossless, for pictures that do not arrive encoded.
    compression: dict[str, Codec] = field(default_factory=dict)
    chunk_size: dict[str, int] = field(default_factory=dict)
    chunks: dict[str, tuple[int, ...]] = field(default_factory=dict)
    roles: Roles = field(default_factory=Roles)  # Of the dataset that is written.
    chosen: dict[tuple[str, ColumnType], LayoutChoice] = field(default_factory=dict)  # These come before the rules.
    format_version: int = 1  # Of the corpus that is written.

    @classmethod
    def of(cls, snapshot: _HasLayout | None) -> Layout:
        """The layout that a corpus remembers. What only a later version knows is lossless, and so can be left out."""
        if snapshot is None:
            return cls()
        values = {name: value for name, value in snapshot.layout.items() if name in PARSERS}
        rules = values.get(KEPT_UNDER, [])
        values[KEPT_UNDER] = [rule for rule in rules if not is_choice(rule)]
        layout = cls(format_version=snapshot.format_version)._with(values)
        return layout.with_choices(LayoutChoice.from_rule(rule) for rule in rules if is_choice(rule))

    def with_choices(self, choices: Iterable[LayoutChoice]) -> Layout:
        return replace(self, chosen=self.chosen | {choice.key: choice for choice in choices})

    def decides(self, name: str, storage: ColumnStorage) -> bool:
        """Whether the rules say how to store a column, and so leave nothing to choose."""
        if storage.type.is_picture and rule_for(name, self.images) is not None:
            return True
        if Stacking.of(storage.type) and name in self.images:
            return True
        is_compressed = storage.kind != TABLE and rule_for(name, self.compression) is not None
        return is_compressed or self._asked_chunk(name, storage.type) is not None

    @property
    def has_differences(self) -> bool:
        codecs = [*self.compression.values(), *(choice.storage.codec for choice in self.chosen.values())]
        return any(codec and codec.name == DELTA for codec in codecs)

    def updated(self, options: OptionGroup) -> Layout:
        """This layout with the storage options of any group on top. None leaves an option as it is."""
        return self._with(options.values_of(LayoutOptions))

    def for_dataset(self, *metadata: Mapping[str, Any]) -> Layout:
        """This layout with the roles in a dataset's metadata, of which later ones win."""
        roles = Roles()
        for each in metadata:
            roles |= Roles.in_metadata(each)
        return replace(self, roles=roles)

    def _with(self, values: Mapping[str, Any]) -> Layout:
        changes: dict[str, Any] = {}
        newer: dict[str, dict[str, Any]] = {}
        for name, value in values.items():
            if name in self.rules:
                newer[name] = parse_rules(value, PARSERS[name])
                changes[name] = _on_top(self.rules[name], newer[name])
            elif value is not None:
                changes[name] = PARSERS[name](value)
        lengths, sizes = newer.get("chunks", {}), newer.get("chunk_size", {})
        check_one_way({"chunks": lengths, "chunk_size": sizes})
        asked = Layout(**newer)  # type: ignore[arg-type]
        chosen = {key: each for key, each in self.chosen.items() if not asked.decides(each.column, each.storage)}
        layout = replace(self, chosen=chosen, **changes)
        # A pattern has one or the other.
        return replace(layout, chunks=_without(layout.chunks, sizes), chunk_size=_without(layout.chunk_size, lengths))

    @property
    def rules(self) -> dict[str, dict[str, Any]]:
        """The fields that have a value for each pattern, by name."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if name in PARSERS and isinstance(value, dict)}

    @property
    def chunk_rules(self) -> dict[str, ChunkRule]:
        """Both ways to choose chunks as one table, so that the closer pattern wins whichever way it takes."""
        return {**self.chunk_size, **self.chunks}

    def remembered(self) -> dict[str, Any]:
        """What a snapshot keeps for `of`."""
        options = self._lossless_options()
        if self.chosen:
            options[KEPT_UNDER] = [*options.get(KEPT_UNDER, []), *(each.to_rule() for each in self.chosen.values())]
        return options

    def describe(self) -> dict[str, Any]:
        """What is remembered, for reports."""
        options = self._lossless_options()
        if self.chosen:
            options["auto"] = list(map(str, self.chosen.values()))
        return options

    def _lossless_options(self) -> dict[str, Any]:
        """Those that differ from the defaults."""
        exact = {pattern: codec for pattern, codec in self.images.items() if _is_exact(codec)}
        raw_images = _on_top(self.raw_images, exact)
        if not any(codec.name == VIDEO for codec in raw_images.values()):
            raw_images = {}
        lossless, defaults = replace(self, images={}, raw_images=raw_images), Layout()
        values = {name: getattr(lossless, name) for name in PARSERS}
        return {name: _as_option(value) for name, value in values.items() if value != getattr(defaults, name)}

    def image_settings(self) -> dict[str, str]:
        """`images` in a form that is equal for options that mean the same."""
        settings = {pattern: str(codec.with_defaults()) for pattern, codec in self.images.items()}
        return {ALL: LOSSLESS} | settings

    def unmet_image_options(self, columns: Mapping[str, ColumnStorage]) -> Iterator[str]:
        """Where `images` did less than a user may expect."""
        for pattern in _specific(self.images):
            if not any(matches(name, pattern) for name in columns):
                yield f"The --images pattern {pattern!r} matches no column."
        yield from self.unmet_image_codecs(columns)

    def unmet_image_codecs(self, columns: Mapping[str, ColumnStorage]) -> Iterator[str]:
        """The pictures that are not stored as `images` asks."""
        for name, storage in columns.items():
            asked = rule_for(name, self.images)
            stored = storage.codec and storage.codec.name
            if not asked or asked.name in (LOSSLESS, stored):
                continue
            stacking = Stacking.of(storage.type)
            if stacking and name not in self.images:
                yield (
                    f"{name!r} is not stored as {asked.name}: it is {storage.type}. To store each row as "
                    f"{counted(stacking.count, 'frame')} of {stacking.frame}, name it in full: "
                    f"--images {name}={asked}. Then rollmill's first release can no longer open the corpus."
                )
            elif storage.type.is_frame:
                why = f"it is {storage.type}"
                if can_be_lossy(storage.type):
                    why = "it looks like depth or a mask"
                yield f"{name!r} is not stored as {asked.name}: {why}."

    def storage_for(self, name: str, column: Column) -> ColumnStorage:
        """What arrives encoded stays as it is, unless an option says otherwise."""
        type = column.type
        choice = self.chosen.get((name, type))
        if choice and choice.is_change and _can_follow(choice, column):
            return choice.storage
        if not type.is_numeric_tensor or column.gaps:
            return ColumnStorage(type, TABLE)
        codec = self._picture_codec(name, column)
        if codec and _is_for_frames(codec, column):
            return ColumnStorage(type, STACK, codec)
        if codec and codec.name != VIDEO:
            return ColumnStorage(type, ARRAY, codec, (1, *(type.shape or ())))
        if codec:
            if isinstance(column, VideoColumn) and column.codec == codec:
                return ColumnStorage(type, VIDEO, codec, depth=column.depth)
            return ColumnStorage(type, VIDEO, codec)
        chunk, asked = self._asked_chunk(name, type), rule_for(name, self.compression)
        if asked and asked.name == DELTA and type.numpy_dtype.kind not in "iu":
            asked = replace(asked, name="zstd")  # Differences of floats would round.
        if isinstance(column, EncodedColumn) and column.codec.is_compressor:
            chunk = chunk or column.grid.chunk
            if column.codec.name == DELTA:
                asked = asked or Codec("zstd")  # Differences need format 2, so they enter no corpus unasked.
            if asked is None or column.codec.satisfies(asked):
                return ColumnStorage(type, ARRAY, column.codec, chunk)
        if not chunk and not type.is_picture and type.row_bytes <= _LARGEST_TABLE_ROW:
            return ColumnStorage(type, TABLE)
        return ColumnStorage(type, ARRAY, (asked or Codec("zstd")).with_defaults(), chunk or self._default_chunk(type))

    def _picture_codec(self, name: str, column: Column) -> Codec | None:
        # Frames that are stored apart need format 2. Unasked, only those that arrive lossy move a corpus there.
        takes_stacks = name in self.images or self.format_version > 1
        current = column.codec
        if current and current.is_compressor:
            current = None
        if current and isinstance(column, StackColumn) and not (current.is_lossy or takes_stacks):
            current = None
        rules = self.images
        if current is None and rule_for(name, rules) is None:
            rules = self.raw_images
        asked = rule_for(name, rules)
        if asked is None:
            return current
        if asked.name == LOSSLESS:
            return None
        fits, stacking = _takes(asked, column.type), Stacking.of(column.type)
        if stacking and takes_stacks and name in rules:  # The same shape may hold a board or voxels.
            fits = fits or _takes(asked, stacking.frame)
        is_spared = asked.is_lossy and name not in self.images and self.roles.must_stay_exact(name, column.type)
        if fits and not is_spared:
            if current and current.satisfies(asked):
                return current
            return asked.with_defaults()
        if name in self.images:
            raise UsageError(
                f"{name!r} is {column.type}, and {asked} takes uint8 pictures of at least 16 × 16 with 1 or 3 "
                "channels, or stacks of those. Cast it first, or leave it lossless."
            )
        return current

    def _asked_chunk(self, name: str, type: ColumnType) -> tuple[int, ...] | None:
        """Options for all columns leave frames one to a chunk, and small columns in Parquet.

        No rule fails on any column, since a remembered one would stop the writers of columns that it was not meant for.
        """
        shape, itemsize = type.shape or (), type.numpy_dtype.itemsize
        is_tensor = not type.is_frame and type.row_bytes > _LARGEST_TABLE_ROW
        rules = self.chunk_rules
        if not is_tensor:
            rules = _specific(rules)
        asked = rule_for(name, rules)
        if not asked:
            return None
        rows, *row = chunk_for(asked, shape, itemsize)
        return (min(rows, _LARGEST_CHUNK_BYTES // (itemsize * math.prod(row))), *row)

    def _default_chunk(self, type: ColumnType) -> tuple[int, ...]:
        shape = type.shape or ()
        if type.is_frame_stack and type.row_bytes <= _LARGEST_STACK:
            return (min(_STACKS_PER_CHUNK, _STACK_CHUNK_BYTES // type.row_bytes), *shape)
        if type.is_frame:
            return (1, *shape)
        return fit_chunk(shape, type.numpy_dtype.itemsize, DEFAULT_CHUNK_BYTES)


def _takes(codec: Codec, type: ColumnType) -> bool:
    if codec.name == VIDEO:
        return can_encode(codec, type)
    return can_be_lossy(type)


def _is_for_frames(codec: Codec, column: Column) -> bool:
    """Whether a picture codec is to hold the frames in a column's rows, and not the rows."""
    if codec == column.codec:
        return isinstance(column, StackColumn)
    return not _takes(codec, column.type)


def _can_follow(choice: LayoutChoice, column: Column) -> bool:
    """What arrives in a lossy codec stays so, and only the steps table holds gaps."""
    if (column.codec and column.codec.is_lossy) or (isinstance(column, VideoColumn) and column.depth):
        return False
    return choice.storage.kind == TABLE or not column.gaps


def _as_option(value: object) -> object:
    """A field's value in a form that its parser reads."""
    if isinstance(value, dict):  # A list, because a snapshot sorts its keys and later patterns win.
        return [f"{pattern}={_as_option(each)}" for pattern, each in value.items()]
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, Codec):
        return str(value)
    return value


def _is_exact(codec: Codec) -> bool:
    return codec.name == LOSSLESS or not codec.is_lossy


def _on_top(rules: Mapping[str, T], newer: Mapping[str, T]) -> dict[str, T]:
    return _without(rules, newer) | dict(newer)


def _without(rules: Mapping[str, T], patterns: Container[str]) -> dict[str, T]:
    return {pattern: value for pattern, value in rules.items() if pattern not in patterns}


def _specific(rules: Mapping[str, T]) -> dict[str, T]:
    return _without(rules, [ALL])
