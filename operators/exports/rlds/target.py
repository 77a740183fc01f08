"""A TFDS folder, `<name>/1.0.0/`. A record is an episode, and a piece writes one shard for each of its splits."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ...codecs.chunk import can_be_lossy
from ...containers.tfrecord.writing import LARGEST_MESSAGE, Message, example, size_of, write_record
from ...corpus.shards.layout import LOSSLESS
from ...errors import UsageError
from ...model.columns import Array, Column, as_column
from ...model.episode import EpisodeData
from ...model.json_values import to_json
from ...model.patterns import rule_for
from ...model.schema import MAX_NESTING, TEXT, ColumnType
from ...sources.rlds.folder import FEATURES_FILE, INFO_FILE
from ...sources.rlds.source import INSTRUCTION_COLUMNS
from ...storage import Location
from ..contents import Contents, Notes, dense, unique_names
from ..target import Target, Written
from .episode_fields import EpisodeFields
from .features import PICTURE, RAW, STEPS, RldsFeature, describe_features, fits_float32

_VERSION = "1.0.0"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"  # Without the total, so that a shard keeps its name.
_USUAL_SPLITS = ("train", "val", "valid", "validation", "test")
_SHARD_BYTES = 256 * 2**20
_JPEG_SHRINKAGE = 10
_FLAG, _ONE_TEXT = ColumnType("bool", ()), ColumnType(TEXT, ())
_FIRST, _LAST, _TERMINAL = (f"{STEPS}/is_{name}" for name in ("first", "last", "terminal"))
_INSTRUCTION = f"{STEPS}/language_instruction"
_FILLED = {
    _FIRST: "true on the first step",
    _LAST: "true on the last step",
    _TERMINAL: "false",
    _INSTRUCTION: "the episode's instruction, or empty text",
}
_OWN_COLUMNS = {
    _FIRST: "info/is_first",
    _LAST: "info/is_last",
    _TERMINAL: "terminated",
    _INSTRUCTION: "info/language_instruction",
}


class RldsTarget(Target):
    takes = ("images",)
    entries = (_VERSION,)
    last_file = f"{_VERSION}/{INFO_FILE}"
    record_file = f"{_VERSION}/made-from.json"
    card_tags = ("rlds",)

    @classmethod
    def place_for(cls, destination: Location) -> Location:
        if destination.name == _VERSION:
            destination = destination.parent
        _check_name(destination)
        return destination

    def prepare(self, notes: Notes) -> None:
        contents = self.contents
        self._name = self.places.final.name
        self._split_names, self._split_of = _choose_splits(contents, notes)
        types = contents.arrays(notes, text=True, most_axes=MAX_NESTING // 2)
        for name, type in list(types.items()):
            if 0 in (type.shape or ()):
                notes.left_out[name] = f"the format has no place for {types.pop(name)}"
        if "info/is_last" in types and contents.columns["info/is_last"].has_final_row:
            del types["info/is_last"]  # It marks the row that is left out.
        self._filled = [key for key in (_FIRST, _LAST, _TERMINAL) if types.get(_OWN_COLUMNS[key]) != _FLAG]
        if _needs_instruction(contents, types):
            self._filled.append(_INSTRUCTION)
        notes.filled |= {key: _FILLED[key] for key in self._filled}
        self._columns = _columns_by_key(list(types), self._filled, notes)
        self._features = {key: self._feature(name, types[name], notes) for key, name in self._columns.items()}
        self._features |= {key: RldsFeature(_FLAG) for key in self._filled}
        if _INSTRUCTION in self._filled:
            self._features[_INSTRUCTION] = RldsFeature(_ONE_TEXT)
        self._fields = EpisodeFields(contents, notes)
        self._features |= self._fields.features
        contents.note_final_rows(notes, types)

    def _feature(self, name: str, type: ColumnType, notes: Notes) -> RldsFeature:
        asked = rule_for(name, self.options.layout.images)
        if asked and asked.name not in (LOSSLESS, "jpeg"):
            raise UsageError(f"RLDS takes --images lossless or jpeg[:QUALITY]; found {asked}.")
        channels = (type.shape or ())[2:]
        if self.contents.columns[name].is_encoded_as("jpeg"):
            if not channels:
                notes.changed[name] = "it has an axis of one channel, as TFDS's pictures must"
            return RldsFeature(type, PICTURE)
        if type.is_picture and channels in {"uint8": [(1,), (3,), (4,)], "uint16": [(1,)]}.get(type.dtype, ()):
            if asked and asked.name == "jpeg" and can_be_lossy(type) and not self.contents.must_stay_exact(name, type):
                notes.changed[name] = f"encoded as {asked.with_defaults()}, which is lossy"
                return RldsFeature(type, PICTURE, asked.with_defaults())
            return RldsFeature(type, PICTURE)
        if type.dtype == "float64":
            blocks = self.contents.blocks(name)
            if not all(fits_float32(np.ma.filled(block, 0)) for block in blocks):
                notes.changed[name] = (
                    "it has TFDS's encoding 'bytes', which keeps all 64 bits. For trainers that skip TFDS's decoding, "
                    f"as Octo and OpenVLA do, convert the corpus with --cast {name}=float32"
                )
                return RldsFeature(type, RAW)
        return RldsFeature(type)

    def pieces(self) -> Sequence[range]:
        cost = 0
        for key, name in self._columns.items():
            feature = self._features[key]
            if feature.codec or self.contents.columns[name].is_encoded_as("jpeg"):
                cost += feature.type.row_bytes // _JPEG_SHRINKAGE
            else:
                cost += feature.type.row_bytes
        self.bytes = cost * int(self.contents.num_steps.sum())
        pieces = self.contents.cut(cost, _SHARD_BYTES)
        self._shards: dict[range, dict[int, str]] = defaultdict(dict)  # Each piece's file for each split.
        counts = [0] * len(self._split_names)
        for piece in pieces:
            for split in np.unique(self._split_of[piece.start : piece.stop]).tolist():
                name = f"{self._name}-{self._split_names[split]}.tfrecord-{counts[split]:05}"
                self._shards[piece][split] = f"{_VERSION}/{name}"
                counts[split] += 1
        return pieces

    def write(self, piece: range) -> Written:
        """Its details are the number of records and of bytes in its shard of each split."""
        written, shards = Written(len(piece)), self._shards[piece]
        all_fields = self._fields.of(piece)  # An id among them changes with its dataset's name.
        values = [[each.tolist() for each in fields.values()] for fields in all_fields]
        part = self.part(piece, self._features, self._columns, values)
        written.details = self.keep(part, written, list(shards.values()))
        if written.details is not None:
            return written
        totals = {self._split_names[split]: [0, 0] for split in shards}
        with ExitStack() as resources:
            files = {}
            for split, name in shards.items():
                path = resources.enter_context((self.destination / name).writing())
                files[split] = resources.enter_context(path.open("wb"))
            episodes = self.contents.episodes(piece, written.notes)
            for (number, episode), fields in zip(episodes, all_fields, strict=True):
                record, split = self._record(episode, fields, written.notes), int(self._split_of[number])
                write_record(files[split], record)
                totals[self._split_names[split]][0] += 1
                totals[self._split_names[split]][1] += size_of(record)
        written.details = totals
        written.add_part(part, list(shards.values()), totals)
        return written

    def _record(self, episode: EpisodeData, fields: dict[str, Array], notes: Notes) -> Message:
        rows = np.arange(episode.num_steps)
        filled = {
            _FIRST: rows == 0,
            _LAST: rows == rows[-1],
            _TERMINAL: rows < 0,
            _INSTRUCTION: np.full(len(rows), episode.instruction or ""),
        }
        columns: dict[str, Column] = {key: as_column(values) for key, values in fields.items()}
        columns |= {key: as_column(filled[key]) for key in self._filled}
        for key, name in self._columns.items():
            columns[key] = dense(episode, name, notes, self._features[key].type).slice(0, len(rows))
        record = example({key: self._features[key].encode(column) for key, column in columns.items()})
        if size_of(record) > LARGEST_MESSAGE:
            raise UsageError(
                f"The episode {episode.key!r} takes {size_of(record):,} bytes, and TensorFlow reads records of at most "
                "2 GiB. Use --images jpeg, split the episode, or leave it out with --where."
            )
        return record

    def pause(self, details: list[Any]) -> list[Any]:
        return details

    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        folder, metadata = self.destination / _VERSION, self.contents.metadata
        info: dict[str, object] = {"name": self._name, "version": _VERSION, "fileFormat": "tfrecord"}
        info |= {key: metadata[key] for key in ("description", "citation") if isinstance(metadata.get(key), str)}
        splits = []
        for name in self._split_names:
            records, sizes = zip(*(each.details[name] for each in written if name in each.details), strict=True)
            counts = {"shardLengths": list(map(str, records)), "numBytes": str(sum(sizes))}
            splits.append({"name": name, **counts, "filepathTemplate": _TEMPLATE})
        descriptions = {}
        if self.contents.formats == {"rlds"}:  # The rest is what the source's own TFDS files said.
            descriptions = _mapping(metadata.get("descriptions"))
            metadata = _mapping(metadata.get("metadata")) | {key: metadata[key] for key in {"fps"} & set(metadata)}
        if metadata:
            (folder / "metadata.json").write(to_json(metadata).encode())
        (folder / FEATURES_FILE).write(json.dumps(describe_features(self._features, descriptions), indent=2).encode())
        (folder / INFO_FILE).write(json.dumps(info | {"splits": splits}, indent=2).encode())


def _mapping(value: object) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return {}


def _check_name(folder: Location) -> None:
    """TFDS looks a name up in snake case, so it would not find a folder with a capital letter."""
    if re.fullmatch(r"[a-z][a-z0-9_]*", folder.name):
        return
    if re.fullmatch(r"\d+\.\d+\.\d+", folder.name):
        raise UsageError(f"An RLDS export has the version {_VERSION}, found {folder.name}. Export to {folder.parent}.")
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", folder.name).lower())
    if not words or words[0][0].isdigit():
        words.insert(0, "data")
    raise UsageError(
        f"TFDS would refuse the name {folder.name!r} of {folder}: it takes a small letter, and then small letters, "
        f"digits or underscores. Nothing was written. Name the folder {'_'.join(words)}, for example."
    )


def _choose_splits(contents: Contents, notes: Notes) -> tuple[list[str], Array]:
    """The splits in the order of their first episodes, and the one that each episode is written to."""
    numbers: dict[str, int] = {}
    chosen = []
    for rows in contents.selection.row_blocks():
        for row in rows.select(["dataset", "splits"]).to_pylist():
            splits = row["splits"] or ["train"]
            name = next((name for name in _USUAL_SPLITS if name in splits), splits[0])
            if len(splits) > 1:
                notes.left_out["episode splits"] = (
                    f"an episode in several is written once: in the first of {', '.join(_USUAL_SPLITS)} that it has"
                )
            if name not in numbers and (name == "all" or not re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII)):
                dataset = contents.selection.index.datasets[row["dataset"]].name
                raise UsageError(
                    f"TFDS would refuse the split {name!r} of the dataset {dataset!r}: it takes letters, digits, "
                    "hyphens and underscores, and keeps 'all' for itself. Relabel those episodes with another split."
                )
            chosen.append(numbers.setdefault(name, len(numbers)))
    return list(numbers), np.array(chosen, np.int32)


def _needs_instruction(contents: Contents, types: dict[str, ColumnType]) -> bool:
    if contents.formats != {"rlds"}:
        return types.get(_OWN_COLUMNS[_INSTRUCTION]) != _ONE_TEXT
    is_held = any(types.get(name) == _ONE_TEXT for name in INSTRUCTION_COLUMNS)
    return not is_held and contents.selection.rows()["instruction"].null_count < len(contents)


def _columns_by_key(names: list[str], filled: list[str], notes: Notes) -> dict[str, str]:
    """Infos lie beside the observation and the action, under another name where theirs is taken."""
    own = {column: key.removeprefix(f"{STEPS}/") for key, column in _OWN_COLUMNS.items()}
    tops = {}
    for name in sorted(names, key=lambda name: (name.startswith("info/"), name not in own)):
        top = "/".join(name.split("/")[: 1 + name.startswith("info/")])
        tops[top] = own.get(top, top.removeprefix("info/"))
    taken = [key.removeprefix(f"{STEPS}/") for key in filled]
    columns = {}
    for top, free in unique_names(tops, taken).items():
        if free != tops[top]:
            notes.changed[top] = f"it is named {free}, as {tops[top]} is taken"
        for name in names:
            if name == top or name.startswith(f"{top}/"):
                columns[f"{STEPS}/{free}{name[len(top) :]}"] = name
    return columns
