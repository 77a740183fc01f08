"""One pass over an episode: its findings, and the fingerprints that the rules across episodes need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from gymnasium import spaces

from ..codecs.video import VideoColumn
from ..corpus.index.index import Index
from ..corpus.reading.episode import Episode, episode_data
from ..errors import EpisodeError
from ..model.columns import Array, Column, Values, as_column, join
from ..model.roles import DEPTH, MASK, Roles
from ..model.schema import ColumnType
from ..model.spaces import AnySpace, space_from_plain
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
    roles: Roles

    @classmethod
    def of(cls, index: Index, dataset: str, rules: frozenset[str]) -> Expectations:
        record = index.require_dataset(dataset).record(index.store)
        bounds = {}
        if "action-range" in rules and record.metadata.get("action_space"):
            bounds = dict(_bounds("action", space_from_plain(record.metadata["action_space"])))
        # In robomimic data `dones` is set on every step where the task is solved.
        is_robomimic = record.settings.get("format") == "robomimic" or "env_args" in record.metadata
        return cls(bounds, is_robomimic, Roles.in_metadata(record.metadata))


def _bounds(name: str, space: AnySpace) -> Iterator[tuple[str, tuple[Array, Array]]]:
    if isinstance(space, spaces.Dict):
        for key, member in space.items():
            yield from _bounds(f"{name}/{key}", member)
    elif isinstance(space, spaces.Tuple):
        for number, member in enumerate(space.spaces):
            yield from _bounds(f"{name}/{number}", member)
    elif isinstance(space, spaces.Box):
        yield name, (np.ravel(space.low), np.ravel(space.high))
    elif isinstance(space, spaces.Discrete):
        yield name, (np.ravel(space.start), np.ravel(space.start + space.n - 1))
    elif isinstance(space, spaces.MultiDiscrete):
        yield name, (np.ravel(space.start), np.ravel(space.start + space.nvec - 1))
    elif isinstance(space, spaces.MultiBinary):
        yield name, (np.zeros(1), np.ones(1))


class ColumnFingerprint(NamedTuple):
    type: ColumnType
    digest: int  # Of its first T rows.
    constant: int | None  # The digest of its one value, if it has only one.


@dataclass
class EpisodeScan:
    """An episode's own findings, and what the `Census` compares with other episodes."""

    findings: list[Finding] = field(default_factory=list)
    columns: dict[str, ColumnFingerprint] = field(default_factory=dict)  # Numeric observations and actions.
    digest: bytes | None = None  # None where two episodes could be equal by chance.


def scan_episode(
    episode: Episode, expected: Expectations, rules: frozenset[str], *, frames: bool = True
) -> EpisodeScan:
    """Apply the rules to one episode. Without `frames` no picture is read, which is far quicker."""
    scanners = []
    for name, stored in sorted(episode_data(episode).columns.items()):
        column = as_column(stored)
        rules_need_frames = bool(rules & _FRAME_RULES) or column.type.numpy_dtype.kind == "f"
        if column.type.is_frame and not (frames and rules_need_frames):
            continue
        scanner = _ColumnScanner(name, column, expected)
        try:
            with np.errstate(all="ignore"):
                scanner.run(episode.num_steps)
        except EpisodeError as error:
            raise EpisodeError(f"Episode {episode.id!r}, column {name!r}: {error}") from error
        scanners.append(scanner)
    scan = _fingerprinted([each for each in scanners if each.is_content], episode.num_steps)
    scan.findings = [finding for finding in _findings(episode, scanners) if finding.rule in rules]
    return scan


def _fingerprinted(scanners: list[_ColumnScanner], steps: int) -> EpisodeScan:
    scan = EpisodeScan()
    digest = xxhash.xxh3_128()
    for each in scanners:
        digest.update(each.name.encode() + each.digest.digest())
        if each.is_number and steps and each.column.type.is_fixed_size:
            scan.columns[each.name] = ColumnFingerprint(each.column.type, each.digest.intdigest(), each.constant)
    is_rich = any(each.type.numpy_dtype.kind == "f" or each.type.is_frame for each in scan.columns.values())
    fewest_steps = 2 if is_rich else _FEWEST_DISCRETE_STEPS
    if scan.columns and steps >= fewest_steps:
        scan.digest = digest.digest()
    return scan


def _findings(episode: Episode, scanners: list[_ColumnScanner]) -> Iterator[Finding]:
    motions = [each.signal("motion") for each in scanners if "motion" in each.signals]
    for each in scanners:
        place = episode.dataset, episode.id, each.name
        for rule, phrase in _PHRASES.items():
            if rule in each.signals and each.signal(rule).any():
                yield at_steps(rule, phrase, *place, spans_of(each.signal(rule)))
        if "novelty" in each.signals:
            spans = cameras.frozen(np.where(each.signal("black-camera"), np.inf, each.signal("novelty")), motions)
            if spans:
                yield at_steps("frozen-camera", "repeats one frame", *place, spans)


class _ColumnScanner:
    """Reads a column once, block by block, and keeps for each rule one flag or number per row."""

    def __init__(self, name: str, column: Column, expected: Expectations) -> None:
        self.name, self.column, self._expected = name, column, expected
        self._role = expected.roles.of(name, column.type) if column.type.is_frame else None
        self._root = name.partition("/")[0]
        self.is_content = self._root in ("observation", "action")
        self.is_number = column.type.holds_numbers
        self.signals: dict[str, list[Array]] = defaultdict(list)
        self.digest = xxhash.xxh3_64()
        self.constant: int | None = None
        self._video_novelty = None
        if isinstance(column, VideoColumn) and column.codec.is_lossy and not column.depth:
            self._video_novelty = cameras.VideoNovelty(column.type)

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
                both = block
                if last is not None:  # The row before the block comes along, for the rules that compare neighbours.
                    both = np.asanyarray(join([last, block]))
                for name, signal in self._signals(block, both, stop == len(self.column)):
                    self.signals[name].append(signal[-len(block) :])
                last = block[-1:]

    def _hash(self, rows: Values) -> None:
        if not isinstance(rows, list):
            rows = [rows]
        for part in rows:
            if part is not None and self.is_number:
                self.digest.update(np.ascontiguousarray(part).data)
            else:
                self.digest.update(repr(np.asarray(part).tolist()).encode())

    def _note_constant(self, block: Array, last: Array | None) -> None:
        has_varied = last is not None and self.constant is None
        if has_varied or not self.is_content:
            return
        first = np.asarray(block[0] if last is None else last[0])
        self.constant = None
        if np.array_equal(first, block[-1]) and (np.asarray(block) == first).all():
            self.constant = xxhash.xxh3_64_intdigest(first.tobytes())

    def _signals(self, block: Array, both: Array, is_last: bool) -> Iterator[tuple[str, Array]]:
        name, type = self.name, self.column.type
        is_float = block.dtype.kind == "f"
        holds_depth = self._role == DEPTH
        if is_float and not holds_depth:  # A depth camera marks what it cannot see that way.
            yield "non-finite", values.non_finite(block)
        if type.is_frame:
            is_photo = self._role not in (DEPTH, MASK) and (len(type.shape or ()) == 3 or type.dtype == "uint8")
            if (is_photo or holds_depth) and not np.ma.is_masked(both):
                yield "black-camera", cameras.black(block)
                if self._video_novelty:
                    yield "novelty", self._video_novelty(block)
                else:
                    yield "novelty", cameras.novelty(both)
        elif values.is_clock(name) and block.shape[1] == 1:
            yield "timestamp-gap", values.clock_faults(both)
        elif self._root == "observation" and is_float:
            moves = values.changes(both)
            yield "motion", abs(moves).sum(axis=1)
            if values.should_be_smooth(name):
                yield "state-jump", values.jumps(both, moves)
        elif name in _END_FLAGS and not self._expected.flags_mark_success:
            flags = np.asarray(np.ma.filled(block, 0).any(axis=1))
            if is_last:
                flags[-1] = False
            yield "early-end-flag", flags
        bounds = self._expected.bounds.get(name)
        if bounds and len(bounds[0]) in (1, block.shape[1]):
            yield "action-range", values.outside(block, *bounds)
