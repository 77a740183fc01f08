"""One pass over an episode: its findings, and the fingerprints that the rules across episodes need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash
from gymnasium import spaces

from ..codecs.video import VideoColumn
from ..corpus.index.index import Index
from ..corpus.reading.episode import Episode, episode_data
from ..errors import EpisodeError
from ..model.columns import Array, Column, Values, as_column, join
from ..model.schema import ColumnType, is_depth, must_stay_exact
from ..model.spaces import space_from_plain
from . import cameras, values
from .finding import Finding, at_steps, spans_of

_END_FLAGS = ("terminated", "truncated")
_FEWEST_DISCRETE_STEPS = 30  # Shorter episodes of small integers repeat by chance.
_FRAME_RULES = {"frozen-camera", "black-camera", "duplicate-episode", "duplicate-column", "constant-column"}
_PHRASES = {
    "non-finite": "is NaN or infinite",
    "action-range": "is outside the action space",
    "black-camera": "is black",
    "timestamp-gap": "skips or runs backwards",
    "state-jump": "jumps",
    "early-end-flag": "is set before the end",
}


@dataclass(frozen=True)
class Expectations:
    """What a dataset's record says about its episodes."""

    bounds: Mapping[str, tuple[Array, Array]]  # Of each action column, flat.
    flags_mark_success: bool

    @classmethod
    def of(cls, index: Index, dataset: str, rules: frozenset[str]) -> Expectations:
        record = index.require_dataset(dataset).record(index.store)
        plain = record.metadata.get("action_space") if "action-range" in rules else None
        space = space_from_plain(plain) if plain else None
        # In robomimic data `dones` is set on every step where the task is solved.
        is_robomimic = record.settings.get("format") == "robomimic" or "env_args" in record.metadata
        return cls(dict(_bounds("action", space)), is_robomimic)


def _bounds(name: str, space: Any) -> Iterator[tuple[str, tuple[Array, Array]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, member in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _bounds(f"{name}/{key}", member)
    elif isinstance(space, spaces.Box):
        yield name, (np.ravel(space.low), np.ravel(space.high))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield name, (np.ravel(space.start), np.ravel(space.start + count - 1))
    elif isinstance(space, spaces.MultiBinary):
        yield name, (np.zeros(1), np.ones(1))


class ColumnPrint(NamedTuple):
    type: ColumnType
    digest: int  # Of its first T rows.
    constant: int | None  # The digest of its one value, if it has only one.


@dataclass
class EpisodeScan:
    findings: list[Finding] = field(default_factory=list)
    columns: dict[str, ColumnPrint] = field(default_factory=dict)  # Numeric observations and actions.
    digest: bytes | None = None  # None where two episodes could be equal by chance.


def scan_episode(
    episode: Episode, expected: Expectations, rules: frozenset[str], *, frames: bool = True
) -> EpisodeScan:
    """Without `frames` no picture is read, which is far quicker."""
    scan, digest = EpisodeScan(), xxhash.xxh3_128()
    passes = [
        _Pass(name, as_column(column), expected) for name, column in sorted(episode_data(episode).columns.items())
    ]
    for each in passes:
        type = each.column.type
        if type.is_frame and not (frames and (rules & _FRAME_RULES or type.numpy_dtype.kind == "f")):
            continue
        try:
            with np.errstate(all="ignore"):
                each.run(episode.num_steps)
        except EpisodeError as error:
            raise EpisodeError(f"Episode {episode.id!r}, column {each.name!r}: {error}") from error
        if each.is_content:
            digest.update(each.name.encode() + each.digest.digest())
            if each.is_number and episode.num_steps and each.column.type.is_fixed_size:
                scan.columns[each.name] = ColumnPrint(each.column.type, each.digest.intdigest(), each.constant)

    motions = [each.signal("motion") for each in passes if "motion" in each.signals]
    for each in passes:
        place = episode.dataset, episode.id, each.name
        for rule, phrase in _PHRASES.items():
            if rule in each.signals and (flags := each.signal(rule)).any():
                scan.findings.append(at_steps(rule, phrase, *place, spans_of(flags)))
        if "novelty" in each.signals:
            spans = cameras.frozen(np.where(each.signal("black-camera"), np.inf, each.signal("novelty")), motions)
            scan.findings += [at_steps("frozen-camera", "repeats one frame", *place, spans)] if spans else []
    scan.findings = [finding for finding in scan.findings if finding.rule in rules]

    is_rich = any(each.type.numpy_dtype.kind == "f" or each.type.is_frame for each in scan.columns.values())
    if scan.columns and episode.num_steps >= (2 if is_rich else _FEWEST_DISCRETE_STEPS):
        scan.digest = digest.digest()
    return scan


class _Pass:
    """Reads a column once, block by block, and keeps for each rule one flag or number per row."""

    def __init__(self, name: str, column: Column, expected: Expectations) -> None:
        self.name, self.column, self._expected = name, column, expected
        self._root = name.partition("/")[0]
        self.is_content = self._root in ("observation", "action")
        self.is_number = column.type.numpy_dtype.kind in "biuf"
        self.signals: dict[str, list[Array]] = defaultdict(list)
        self.digest = xxhash.xxh3_64()
        self.constant: int | None = None
        is_lossy_video = isinstance(column, VideoColumn) and column.codec.is_lossy and not column.depth
        self._video_novelty = cameras.VideoNovelty(column.type) if is_lossy_video else None

    def signal(self, name: str) -> Array:
        return np.concatenate(self.signals[name])

    def run(self, steps: int) -> None:
        if not (self.is_number or self.is_content):
            return
        last: Array | None = None
        for start, stop in self.column.spans():
            rows = self.column.read(start, stop)
            if self.is_content:
                self._hash(rows[: steps - start])
            if not self.is_number:
                continue
            if isinstance(rows, list):
                flags = [row is not None and not np.isfinite(row).all() for row in rows]
                self.signals["non-finite"].append(np.array(flags, bool))
            elif rows.size:
                block = rows.reshape(len(rows), -1)
                self._note_constant(block, last)
                # The row before the block comes along, for the rules that compare neighbours.
                both = block if last is None else np.asanyarray(join([last, block]))
                for name, signal in self._signals(block, both, stop == len(self.column)):
                    self.signals[name].append(signal[-len(block) :])
                last = block[-1:]

    def _hash(self, rows: Values) -> None:
        for part in rows if isinstance(rows, list) else [rows]:
            is_plain = part is not None and self.is_number
            self.digest.update(
                np.ascontiguousarray(part).data if is_plain else repr(np.asarray(part).tolist()).encode()
            )

    def _note_constant(self, block: Array, last: Array | None) -> None:
        if self.is_content and (last is None or self.constant is not None):
            first = np.asarray(block[0] if last is None else last[0])
            is_constant = np.array_equal(first, block[-1]) and (np.asarray(block) == first).all()
            self.constant = xxhash.xxh3_64_intdigest(first.tobytes()) if is_constant else None

    def _signals(self, block: Array, both: Array, is_last: bool) -> Iterator[tuple[str, Array]]:
        name, type, is_float = self.name, self.column.type, block.dtype.kind == "f"
        holds_depth = type.is_frame and is_depth(name)
        if is_float and not holds_depth:  # A depth camera marks what it cannot see that way.
            yield "non-finite", values.non_finite(block)
        if type.is_frame:
            is_photo = not must_stay_exact(name) and (len(type.shape or ()) == 3 or type.dtype == "uint8")
            if (is_photo or holds_depth) and not np.ma.is_masked(both):
                yield "black-camera", cameras.black(block)
                yield "novelty", self._video_novelty(block) if self._video_novelty else cameras.novelty(both)
        elif values.is_clock(name) and block.shape[1] == 1:
            yield "timestamp-gap", values.clock_faults(both)
        elif self._root == "observation" and is_float:
            moves = values.changes(both)
            yield "motion", abs(moves).sum(axis=1)
            if values.should_be_smooth(name):
                yield "state-jump", values.jumps(both, moves)
        elif name in _END_FLAGS and not self._expected.flags_mark_success:
            flags = np.asarray(np.ma.filled(block, 0).any(axis=1))
            flags[-1] &= not is_last
            yield "early-end-flag", flags
        if (bounds := self._expected.bounds.get(name)) and len(bounds[0]) in (1, block.shape[1]):
            yield "action-range", values.outside(block, *bounds)
