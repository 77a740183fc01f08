"""What is to become of each array."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Final

import xxhash

from ...operators.containers.zarr import codecs as zarr_codecs
from ...operators.containers.zarr import grid
from ...operators.containers.zarr.array import Document, Unsupported, ZarrArray
from ...operators.corpus.shards.candidates import OutOfTime
from ...operators.errors import SourceError, UsageError
from ...operators.model.json_values import to_json
from ...operators.rechunk import auto, swap
from ...operators.rechunk.files import FilesByKey
from ...operators.rechunk.pieces import block_shape
from ...operators.rechunk.rules import Rules, compressor_of
from ...operators.rechunk.tree import Tree
from ...operators.storage import Location
from ..reports.handing_over import ArrayChunking, ArrayOutcome, RechunkedArray

REWRITTEN: Final = "rewritten"
REMAINING: Final = "remaining"
IN_SHAPE: Final = "in_shape"
LEFT: Final = "left"
SKIPPED: Final = "skipped"
UNMEASURED: Final = "the time limit came before --auto had measured it"
_COST_OF_A_PASS = 3  # Writing an array once more, in reads of it.


@dataclass(eq=False)
class ArrayPlan:
    path: str
    document: Document
    files: FilesByKey
    outcome: ArrayOutcome
    why: str = ""
    old: ZarrArray | None = None
    new: ZarrArray | None = None
    changes: Document = field(default_factory=dict)  # To its document.
    chunk_files: FilesByKey = field(default_factory=dict)
    new_bytes: int | None = None
    choice: auto.ArrayChoice | None = None  # One of `--auto` that the source has no note of.

    def keep_choice(self, store: Location) -> None:
        if self.choice:
            (store / self.path / auto.NOTE).write(self.choice.to_bytes())

    def draft_note(self, drafts: Location) -> Location:
        """Where an unfinished destination keeps the choice. Measuring again could give another, and void the work."""
        return drafts / digest(to_json([self.path, self.document], sort_keys=True), {})

    @property
    def identity(self) -> str:
        """Changes with the stored chunks and with what is asked, so that only staged work that still holds is used."""
        return digest(to_json([self.document, self.changes], sort_keys=True), self.chunk_files)

    def to_plain(self) -> RechunkedArray:
        plain: RechunkedArray = {
            "path": self.path,
            "outcome": self.outcome,
            "why": self.why,
            "shape": None,
            "dtype": None,
            "absent_files": None,
            "before": None,
            "after": None,
        }
        old = self.old
        if old:
            plain["shape"] = list(old.shape)
            plain["dtype"] = _dtype_name(old)
            plain["absent_files"] = max(0, math.prod(grid.counts(old.shape, old.file_shape)) - len(self.chunk_files))
            plain["before"] = _chunking(old, sum(file.size for file in self.chunk_files.values()))
        if self.new:
            plain["after"] = _chunking(self.new, self.new_bytes)
        return plain


def _chunking(array: ZarrArray, size: int | None) -> ArrayChunking:
    shards = None
    if array.sharding:
        shards = list(array.sharding.shape)
    return {"chunks": list(array.chunks), "shards": shards, "compression": str(compressor_of(array)), "bytes": size}


def _dtype_name(array: ZarrArray) -> str:
    if array.dtype.hasobject:
        return "text"
    return str(array.dtype)


def digest(text: str, files: FilesByKey) -> str:
    versions = "\n".join([text, *sorted([f"{key}:{file.version}" for key, file in files.items()])])
    return xxhash.xxh3_64_hexdigest(versions.encode(errors="replace"))


def chunk_files(array: ZarrArray, files: FilesByKey) -> FilesByKey:
    is_chunk = array.key_pattern.fullmatch
    return {key: file for key, file in files.items() if is_chunk(key)}


def plan_array(
    tree: Tree, path: str, rules: Rules, drafts: Location | None, must_stop: Callable[[], bool]
) -> ArrayPlan:
    """`drafts` is the folder of a destination's notes, and None in place."""
    plan = ArrayPlan(path, tree.arrays[path], tree.files[path], LEFT)
    if swap.is_locked(plan.document):
        if drafts:
            raise SourceError(
                f"A rechunk of {tree.store.location} in place is unfinished. Run that again first.",
                file=tree.store.location,
            )
        return replace(plan, outcome=REMAINING, why="an interrupted swap is finished first")
    try:
        plan.old = old = ZarrArray.parse(path, plan.document)
    except Unsupported as reason:
        if not rules.selects(path):
            return plan
        return replace(plan, outcome=SKIPPED, why=str(reason))
    plan.chunk_files = chunk_files(old, plan.files)
    if not rules.selects(path):
        return plan
    if old.holds_pictures and not rules.decodes_pictures(path):
        return replace(plan, why=f"encoded pictures stay so, unless --compression {path}=CODEC names the array")
    goal = rules.goal_for(path)
    if not goal:
        changes = rules.changes(old, plan.document)
    else:
        choice = auto.remembered(auto.note_of(tree.store, path), path, plan.document, goal)
        if choice is None and drafts and plan.draft_note(drafts).exists():
            choice = plan.choice = auto.remembered(plan.draft_note(drafts).read(), path, plan.document, goal)
        if choice is None and auto.can_be_measured(old):
            sizes = {key: file.size for key, file in plan.chunk_files.items()}
            try:
                choice = plan.choice = auto.choose(tree.store, old, plan.document, sizes, goal, must_stop)
            except OutOfTime:
                return replace(plan, outcome=REMAINING, why=UNMEASURED)
        if choice is None:
            return replace(plan, why="it has no stored numbers for --auto to sample")
        plan.why = choice.advice
        changes = {name: value for name, value in choice.fields.items() if value != plan.document.get(name)}
    if not changes:
        return replace(plan, outcome=IN_SHAPE)
    try:
        new = ZarrArray.parse(path, plan.document | changes)
    except Unsupported as reason:
        raise UsageError(f"Cannot rechunk {path!r} so: {reason}.") from None
    return replace(plan, outcome=REMAINING, new=new, changes=changes)


def intermediate_array(old: ZarrArray, new: ZarrArray) -> ZarrArray | None:
    """A grid between two that cross so badly that two passes are quicker than reading the old chunks over and over."""

    def rereads(source: ZarrArray, target: ZarrArray) -> float:
        return grid.rereads(source.shape, source.chunks, block_shape(source, target))

    chunks = tuple(map(min, block_shape(old, new), block_shape(new, replace(old, sharding=None))))
    codecs = (*(config for config in old.codecs if config["id"] in zarr_codecs.TEXT_FILTERS), {"id": "lz4"})
    between = ZarrArray("", old.shape, chunks, old.fill, codecs, tuple(range(len(chunks))))
    if rereads(old, between) + rereads(between, new) + _COST_OF_A_PASS < rereads(old, new):
        return between
    return None
