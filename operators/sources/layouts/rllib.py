"""RLlib's offline data: Parquet files with a row for each step, or for each piece of an episode."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ...containers.candidate import Candidate
from ...containers.fields.file import pickle_refusal
from ...containers.listing import fingerprint
from ...containers.parquet.arrow import is_binary
from ...containers.parquet.file import ParquetFile
from ...containers.parquet.rows import ParquetCache, ParquetRows, RowNumbers, compact
from ...errors import SourceError, bad_content, describe
from ...model.columns import ColumnLike
from ...model.episode import EpisodeData, flatten
from ...model.rows import groups
from ...storage import FileInfo, Location
from ..final_row import with_final_row
from ..mapping.tree import FileTree
from ..source import Entry, NoSteps, Plan, Source

_Pieces: TypeAlias = tuple[tuple[FileInfo, RowNumbers], ...]

_BLOB, _ID = ("item",), ("eps_id",)
_RENAMED = {"obs": "observation", "actions": "action", "rewards": "reward"}
_RENAMED |= {"terminateds": "terminated", "truncateds": "truncated"}
_BUFFERS = {"observations": "observation", "actions": "action", "rewards": "reward", "infos": "info"}


class RllibSource(Source[_Pieces]):
    """A folder of such files, or of the folders that RLlib makes for each worker and write. Episodes span files."""

    format = "rllib"

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        location = candidate.location
        files = [(location / name, info) for name, info in candidate.children.items() if name.endswith(".parquet")]
        for run in [name for name in candidate.children if name.startswith("run-")][:1]:
            files += [(location / run / each.name, each) for each in (location / run).children()]
        if candidate.head.startswith(b"PAR1"):
            files = [(location, candidate.info)]
        for place, info in files[:2]:
            with suppress(SourceError):  # A damaged file fails the plan.
                file = ParquetFile(place, info)
                if {"eps_id", "obs", "new_obs"} <= set(file.schema.names):
                    return location
                has_blobs = list(file.types) == [_BLOB] and is_binary(file.types[_BLOB]) and file.rows
                if has_blobs and "t_started" in _unpack(place, next(_blobs(file))):
                    return location
                return None
        return None

    @cached_property
    def _cache(self) -> ParquetCache:
        cache = ParquetCache()
        self.resources.callback(cache.close)
        return cache

    @cached_property
    def _folder(self) -> Location:
        if self.location.name.endswith(".parquet") and not self.location.children():
            return self.location.parent
        return self.location

    def plan(self) -> Plan[_Pieces]:
        pattern = "**/*.parquet"
        if self._folder != self.location:
            pattern = glob.escape(self.location.name)
        files = [each for each in FileTree(self._folder).glob(pattern) if not each.is_folder]
        pieces: dict[str, list[tuple[FileInfo, RowNumbers]]] = defaultdict(list)
        sizes: dict[str, int] = defaultdict(int)
        for info in files:
            file = ParquetFile(self._folder / info.name, info)
            if _ID in file.types:
                ids = file.read((_ID,))[_ID].cast(pa.string()).dictionary_encode()
            elif _BLOB in file.types:
                ids = pa.array(
                    [str(_unpack(file.location, blob).get("id_")) for blob in _blobs(file)]
                ).dictionary_encode()
            else:
                raise bad_content(file.location, "there is neither `eps_id` nor `item`", "Move it out of the dataset.")
            for number, rows in groups(ids.indices.to_numpy()):
                key = ids.dictionary[number].as_py()
                pieces[key].append((info, compact(rows)))
                sizes[key] += info.size * len(rows) // file.rows
        return Plan(
            [
                Entry(key, fingerprint([(info.name, info.version) for info, _ in own]), sizes[key], tuple(own))
                for key, own in pieces.items()
            ]
        )

    def read(self, entry: Entry[_Pieces]) -> EpisodeData:
        files = self._cache.files([(self._folder / info.name, info) for info, _ in entry.locator])
        rows = ParquetRows.of(self._cache, [(file, own) for file, (_, own) in zip(files, entry.locator, strict=True)])
        if _ID in rows.types:
            return EpisodeData(entry.key, self._from_steps(rows), len(rows))
        states = [_unpack(rows.where(row), blob) for row, blob in enumerate(rows.arrow(_BLOB).to_pylist())]
        columns = self._from_fragments(rows.where(), sorted(states, key=lambda state: state["t_started"]))
        return EpisodeData(entry.key, columns, len(columns["reward"]))

    def _from_steps(self, rows: ParquetRows) -> dict[str, ColumnLike]:
        columns = {}
        for path, type in rows.types.items():
            field = "/".join(path)
            if path[0] in ("obs", "new_obs") and (is_binary(type) or type in (pa.string(), pa.large_string())):
                refusal = pickle_refusal(rows.where(), f"each row of {field!r}")
                raise SourceError(f"{refusal} Or record with output_compress_columns=[].", file=rows.where())
            if path == _ID or pa.types.is_null(type):
                self.account.drop(field, "it is the episode's name, or empty")
            elif path[0] == "new_obs":
                self.account.map(field, "/".join(["observation", *path[1:]]), "each episode's last row is appended")
            else:
                name = "/".join([_RENAMED.get(path[0], f"info/{path[0]}"), *path[1:]])
                self.account.map(field, name)
                columns[name] = rows.column(path)
            if path[0] == "obs":
                following = rows.column(("new_obs", *path[1:]))
                refusal_at = partial(_out_of_order, rows)
                columns[name] = with_final_row(columns[name], following, (field, "new_obs"), self.account, refusal_at)
        return columns

    def _from_fragments(self, where: Location, states: list[dict[str, Any]]) -> dict[str, ColumnLike]:
        """Each piece repeats the observation that the one before ended with."""
        joined: dict[str, list[Any]] = defaultdict(list)
        step = states[0]["t_started"]
        for number, state in enumerate(states):
            if state["t_started"] != step:
                reason = f"a piece starts at step {state['t_started']:,}; expected {step:,}"
                raise bad_content(where, reason, "A file of the episode is missing or doubled.")
            buffers = {column: state.get(field) for field, column in _BUFFERS.items()}
            buffers |= {f"info/{key}": each for key, each in (state.get("extra_model_outputs") or {}).items()}
            for column, buffer in buffers.items():
                items = _items((buffer or {}).get("data", []))[(buffer or {}).get("lookback", 0) :]
                is_repeated = number > 0 and column in ("observation", "info")
                joined[column] += items[is_repeated:]
            step = states[0]["t_started"] + len(joined["reward"])
        if not joined["reward"]:
            raise NoSteps("it has no step")
        self.absent_parts = []
        if states[0]["t_started"]:
            self.absent_parts = ["the first steps"]
            self.account.warn("Some episodes lack their first steps.")
        columns = flatten({column: items for column, items in joined.items() if items})
        for flag in ("terminated", "truncated"):
            columns[flag] = np.zeros(len(joined["reward"]), bool)
            columns[flag][-1] = bool(states[-1].get(f"is_{flag}"))  # type: ignore[index]
            self.account.map(f"is_{flag}", flag, "set at the last step")
        for field, column in (_BUFFERS | {"extra_model_outputs": "info"}).items():
            self.account.map(field, column)
        return columns


def _out_of_order(rows: ParquetRows, step: int) -> SourceError:
    """Rows have no step number, so only the observations tell that they are whole and in order."""
    reason = f"`new_obs` of step {step:,} is not the next row's `obs`"
    return bad_content(rows.where(step), reason, "Rows of the episode are missing or out of order.")


def _items(data: Any) -> list[Any]:
    """A buffer's values step by step. It is a list, or arrays that may lie in a dict."""
    if isinstance(data, Mapping):
        return [dict(zip(data, row, strict=True)) for row in zip(*map(_items, data.values()), strict=True)]
    return list(data)


def _blobs(file: ParquetFile) -> Iterator[bytes]:
    for group in range(len(file.starts) - 1):
        for batch in file.batches(group, (_BLOB,), 2**22):
            yield from batch.column(0).to_pylist()


def _unpack(file: Location, blob: bytes) -> dict[str, Any]:
    """An episode's state, packed by msgpack with NumPy arrays as msgpack-numpy writes them."""
    import msgpack  # type: ignore[import-untyped]  # Ray depends on it.

    def as_array(node: dict[Any, Any]) -> Any:
        if b"nd" not in node:
            return node
        if node.get(b"kind") == b"O":
            raise pickle_refusal(file, "an array of objects")
        values = np.frombuffer(node[b"data"], np.dtype(node[b"type"]))
        return values.reshape(node.get(b"shape", ()))

    try:
        state = msgpack.unpackb(blob, object_hook=as_array, strict_map_key=False)
    except (ValueError, TypeError, KeyError) as error:
        raise bad_content(file, f"a row is no packed episode ({describe(error)})", "Restore it.") from error
    if not isinstance(state, dict):
        raise bad_content(file, "a row is no packed episode", "Restore it.")
    return state
