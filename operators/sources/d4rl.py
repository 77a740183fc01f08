"""D4RL's flat HDF5 layout, in which many other projects save their buffers too."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import h5py
import numpy as np

from ..containers.account import warn_of_single_steps
from ..containers.bands import differing_rows, parts_in, take
from ..containers.candidate import Candidate
from ..containers.documents import stated_rate
from ..containers.hdf5 import values as hdf5_values
from ..containers.hdf5.file import Hdf5File, is_group, look_inside
from ..errors import UsageError, bad_content
from ..long_lists import LazyList
from ..model.columns import BLOCK_BYTES, Array, Column, ColumnLike, LazyColumn, as_column, concatenate
from ..model.episode import EpisodeData
from ..model.schema import ColumnType
from ..storage import FileInfo, Location
from .source import Entry, Plan, Source, spaced_by_bands

_SINGLE_STEP_ADVICE = (
    "Either the rows are shuffled transitions, or terminals stays set near a goal, as in AntMaze, where the option "
    "cut=timeouts helps."
)
_REQUIRED = ("observations", "actions", "rewards", "terminals")
_FLAGS = {"terminals": "terminated", "timeouts": "truncated"}
_RENAMED = {"observations": "observation", "actions": "action", "rewards": "reward"} | _FLAGS
_NEXT = "next_observations"
# Planning has to read all of next_observations. The rows that it keeps spare tasks from reading them again.
_KEPT_FINAL_BYTES = 64 * 2**20


class _D4rlLocator(NamedTuple):
    start: int
    stop: int
    final: bytes | None  # The observation after the last action, if the plan kept it.
    file: FileInfo
    paths: tuple[str, ...]  # The same object in every entry, as is the next.
    unwritten: dict[str, range]


class D4rlSource(Source[_D4rlLocator]):
    """One file with all episodes end to end, a row per step."""

    format = "d4rl"
    known_options = {  # noqa: RUF012
        "cut": "flags (default): end an episode at terminals and timeouts; timeouts: at timeouts alone",
        "max_steps": "also end an episode after this many steps, for files that do not record their time limit",
    }

    _columns: dict[str, ColumnLike] | None = None

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        file = look_inside(candidate)
        if file and all(map(file.has, _REQUIRED)):
            return candidate.location
        return None

    def plan(self) -> Plan[_D4rlLocator]:
        file = self.resources.enter_context(Hdf5File(self.location))
        members = file.members(file.root, skip=("virtual",))
        datasets = {path: node for path, node in members.items() if not is_group(node)}
        per_step = self._per_step(file, datasets)
        for path, dataset in per_step.items():
            self.account.map(path, _column_name(path), _change(path, dataset))
        if file.has("virtual"):
            self.account.drop("virtual", "it repeats the same rows in pieces")
        others = {path: dataset for path, dataset in datasets.items() if path not in per_step}
        metadata = hdf5_values.member_attributes(file, {"": file.root} | members, self.account, "dataset metadata")
        metadata |= hdf5_values.metadata(file, others, self.account, "dataset metadata")
        entries = self._entries(file, per_step)
        return Plan(entries, {"file": self.location.name} | stated_rate(metadata) | metadata, positional_keys=True)

    def _entries(self, file: Hdf5File, per_step: Mapping[str, h5py.Dataset]) -> Sequence[Entry[_D4rlLocator]]:
        bounds, finals = array("q", [0]), bytearray()  # The first episodes' final observations, all of one size.
        final_bytes = 0
        for end, final in self._ends(file, per_step):
            if end > bounds[-1]:
                bounds.append(end)
                finals += final or b""
                final_bytes = final_bytes or len(final or b"")
        paths, info = tuple(per_step), file.info
        read = [dataset for path, dataset in per_step.items() if path != _NEXT]
        row_bytes = sum(map(hdf5_values.decoded_bytes, read)) // max(1, len(per_step["rewards"]))
        unwritten = hdf5_values.unwritten_parts(file, per_step, self.account)
        warn_of_single_steps(np.asarray(bounds), _SINGLE_STEP_ADVICE, self.account)

        def make() -> Iterator[Entry[_D4rlLocator]]:
            for number, (start, stop) in enumerate(pairwise(bounds)):
                final = bytes(finals[number * final_bytes : (number + 1) * final_bytes]) or None
                locator = _D4rlLocator(start, stop, final, info, paths, unwritten)
                yield Entry(f"episode_{number}", info.version, (stop - start) * row_bytes, locator)

        entries = LazyList(len(bounds) - 1, make)
        band_bytes = sum(map(hdf5_values.band_bytes, read))
        if file.stream:  # Planning has spent most of what may be fetched twice, so borders in a bucket are far apart.
            return spaced_by_bands(entries, band_bytes, ratio=64)
        return spaced_by_bands(entries, band_bytes)

    def _per_step(self, file: Hdf5File, datasets: Mapping[str, h5py.Dataset]) -> dict[str, h5py.Dataset]:
        rows = hdf5_values.required_rows(datasets, "rewards")
        optional = [path for path in ("timeouts", _NEXT) if path in datasets]
        for path in (*_REQUIRED, *optional):
            shape = getattr(datasets.get(path), "shape", None)
            if not shape or shape[0] != rows or (path in _FLAGS and shape[1:] not in ((), (1,))):
                found = f"the shape {shape}" if shape else "none"
                raise bad_content(
                    self.location,
                    f"expected a dataset {path!r} with a row for each of {rows or 'the'} rewards, found {found}",
                    "Check --format, or cut them to one length.",
                )
        if _NEXT in datasets and datasets[_NEXT].shape != datasets["observations"].shape:
            raise bad_content(self.location, f"{_NEXT!r} and 'observations' differ in shape", "Remove the first.")
        per_step = {
            path: dataset
            for path, dataset in datasets.items()
            if hdf5_values.row_count(dataset) == rows and path.partition("/")[0] != "metadata"
        }
        for dataset in per_step.values():
            hdf5_values.check_size(file, dataset)
        return per_step

    def _ends(self, file: Hdf5File, datasets: Mapping[str, h5py.Dataset]) -> Iterator[tuple[int, bytes | None]]:
        """The row after each episode, and its final observation where that is kept."""
        cut_at = list(_FLAGS)
        if self.choice("cut", ("flags", "timeouts")) == "timeouts":
            cut_at = ["timeouts"]
        flags = [path for path in cut_at if path in datasets]
        limit = self._max_steps()
        if "timeouts" not in datasets and _NEXT not in datasets and not limit:
            self.account.guess(
                "The file records no time limit, so none ends an episode. The option max_steps sets one."
            )
        needed = list(flags)
        if _NEXT in datasets:
            needed += ["observations", _NEXT]
        shared = hdf5_values.shared_columns(file, {path: datasets[path] for path in needed})
        columns = {path: as_column(column) for path, column in shared.items()}
        rows = len(datasets["rewards"])
        previous = 0
        room = _KEPT_FINAL_BYTES
        step = max(1, BLOCK_BYTES // max([8, *(column.type.row_bytes for column in columns.values())]))
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            ended = np.zeros(stop - start, bool)
            ended[-1] = stop == rows
            for path in flags:
                ended |= np.asarray(columns[path].read(start, stop)).reshape(-1) != 0
            following = None
            if _NEXT in columns:
                seen = np.asarray(columns["observations"].read(start + 1, min(stop + 1, rows)))
                following = np.asarray(columns[_NEXT].read(start, stop))
                resets = differing_rows(seen, following[: len(seen)]) & ~ended[: len(seen)]
                if resets.any():
                    self.account.guess(f"Where {_NEXT} is not the next row's observation, an episode ends unflagged.")
                    ended[: len(seen)] |= resets
            for end in _limited((np.flatnonzero(ended) + start + 1).tolist(), previous, stop, limit):
                final = None
                if following is not None and columns["observations"].type.is_fixed_size and room > 0:
                    final = np.asarray(following[end - 1 - start], seen.dtype).tobytes()
                    room -= len(final)
                yield end, final
                previous = end

    def _max_steps(self) -> int | None:
        value = self.options.get("max_steps")
        if value is None:
            return None
        if not (str(value).isdecimal() and int(value) > 0):
            raise UsageError(f"The d4rl option max_steps takes a whole number above zero, found {value!r}.")
        return int(value)

    def read(self, entry: Entry[_D4rlLocator]) -> EpisodeData:
        start, stop, final, info, paths, unwritten = entry.locator
        self.absent_parts = parts_in(unwritten, start, stop)
        if self._columns is None:
            file = self.resources.enter_context(Hdf5File(self.location, info))
            wanted = range(start, (self.expected or [entry])[-1].locator.stop)
            self._columns = hdf5_values.shared_columns(file, {path: file.get(path) for path in paths}, wanted)
        columns = {
            _column_name(path): _tidied(path, take(column, start, stop))
            for path, column in self._columns.items()
            if path != _NEXT
        }
        if _NEXT in self._columns:
            type = as_column(self._columns["observations"]).type
            if final is None:
                last = np.asarray(as_column(self._columns[_NEXT]).read(stop - 1, stop), type.numpy_dtype)
            else:
                last = np.frombuffer(final, type.numpy_dtype).reshape(1, *(type.shape or ()))
            seen = columns["observation"]
            if isinstance(seen, Column):
                columns["observation"] = concatenate([seen, as_column(last)])
            else:
                columns["observation"] = np.concatenate([seen, last])
        return EpisodeData(entry.key, columns, stop - start, metadata={"first_row": start})


def _limited(ends: list[int], previous: int, stop: int, limit: int | None) -> Iterator[int]:
    """A block's episode ends, with more wherever an episode would pass `limit` steps."""
    if not limit:
        yield from ends
        return
    for end in ends:
        yield from range(previous + limit, end, limit)
        yield end
        previous = end
    yield from range(previous + limit, stop + 1, limit)


def _column_name(path: str) -> str:
    if path == _NEXT:
        return "observation"
    return _RENAMED.get(path, f"info/{path.removeprefix('infos/')}")


def _change(path: str, dataset: h5py.Dataset) -> str:
    if path == _NEXT:
        return "each episode's last row is appended, in the dtype of observations; the others repeat them"
    changes = []
    if path in _FLAGS and dataset.dtype != bool:
        changes.append("true where not zero")
    if path in (*_FLAGS, "rewards") and dataset.shape[1:] == (1,):
        changes.append("N × 1 becomes N")
    return ", ".join(changes)


def _tidied(path: str, values: ColumnLike) -> ColumnLike:
    """Rewards and flags without a second axis of one, and flags as bool."""
    if path != "rewards" and path not in _FLAGS:
        return values

    def tidy(rows: Array) -> Array:
        if rows.shape[1:] == (1,):
            rows = rows[:, 0]
        if path in _FLAGS:
            rows = rows != 0
        return rows

    if not isinstance(values, Column):
        return tidy(values)
    none = tidy(np.asarray(values.read(0, 0)))
    type = ColumnType.of(none.dtype, none.shape[1:])
    return LazyColumn(type, len(values), lambda a, b: tidy(np.asarray(values.read(a, b))))
