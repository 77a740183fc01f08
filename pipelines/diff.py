"""`diff`: how the episodes of two corpora or snapshots differ, in values rather than layout."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..operators.corpus.comparing.exact import episode_differences
from ..operators.corpus.index.schemas import DESCRIPTION, PAIR_SIDES, PAIRS
from ..operators.corpus.reading.episode import episode_data
from ..operators.corpus.reading.locator import PLACE_FIELDS
from ..operators.corpus.reading.selection import Selection
from ..operators.model.columns import Array
from .options.checking import DiffOptions
from .runtime import RunOptions, Runtime, status_of
from .runtime.job import job

_LISTED = 100
_PIECE_BYTES = 64 * 2**20
_BYTES_PER_EPISODE = 50_000  # What opening one costs.
_BYTES_PER_SECOND = 50e6


@job(DiffOptions)
def diff(options: DiffOptions) -> dict[str, Any]:
    """Match episodes by id, and compare their order, index fields, metadata and values, and the preference pairs."""
    first, second = (Selection.open(url, options=options.storage_options) for url in (options.a, options.b))
    ids_a, ids_b = (each.table()["id"].combine_chunks() for each in (first, second))
    keys_a, keys_b = ids_a, ids_b
    if any(pc.count_distinct(ids).as_py() < len(ids) for ids in (ids_a, ids_b)):  # The dataset tells two apart.
        keys_a, keys_b = (_ids_with_datasets(each.table()) for each in (first, second))
    places = pc.index_in(keys_a, keys_b)
    in_a, in_b = np.flatnonzero(places.is_valid()), places.drop_null().to_numpy()
    only_a, only_b = ids_a.filter(places.is_null()), ids_b.filter(pc.invert(pc.is_in(keys_b, keys_a)))
    same_order = bool((np.diff(in_b) > 0).all())

    rows_a, rows_b = first.take(in_a).rows(), second.take(in_b).rows()
    unsure = ~_same_rows(rows_a, rows_b) if first.index.store.root == second.index.store.root else slice(None)
    costs = rows_a["bytes"].to_numpy()[unsure] + _BYTES_PER_EPISODE
    in_a, in_b = in_a[unsure], in_b[unsure]
    changed: list[dict[str, Any]] = []
    counts = {"changed": 0}

    def pieces() -> Iterator[tuple[Selection, Selection]]:
        cuts = np.flatnonzero(np.diff(np.cumsum(costs) // _PIECE_BYTES)) + 1
        for some_a, some_b in zip(np.split(in_a, cuts), np.split(in_b, cuts), strict=True):
            yield first.take(some_a), second.take(some_b)

    def receive(piece: tuple[Selection, Selection], found: list[dict[str, Any]]) -> int:
        counts["changed"] += len(found)
        changed.extend(found[: _LISTED - len(changed)])
        return len(piece[0])

    with Runtime("diff", options.narrowed(RunOptions)) as runtime:
        runtime.require(reads=[first.index.store.root, second.index.store.root])
        runtime.run(_compare, pieces(), receive, total=len(costs), seconds=costs.sum() / _BYTES_PER_SECOND)
        same_pairs = _pairs(first) == _pairs(second)
        equal = same_order and same_pairs and not (changed or len(only_a) or len(only_b))
        return runtime.finish(
            {
                "status": status_of(faults=not equal),
                "equal": equal,
                "same": len(rows_a) - counts["changed"],
                "changed": counts["changed"],
                "only_in_a": len(only_a),
                "only_in_b": len(only_b),
                "same_order": same_order,
                "same_pairs": same_pairs,
                "differences": changed
                + [{"id": id, "differences": ["only in the first"]} for id in only_a[:_LISTED].to_pylist()]
                + [{"id": id, "differences": ["only in the second"]} for id in only_b[:_LISTED].to_pylist()],
            }
        )


def _ids_with_datasets(episodes: pa.Table) -> pa.Array:
    lengths = pc.utf8_length(episodes["dataset"]).cast(pa.string())
    return pc.binary_join_element_wise(lengths, episodes["id"], ":").combine_chunks()


def _same_rows(a: pa.Table, b: pa.Table) -> Array:
    """In one corpus, equal index rows mean equal episodes, since files never change."""
    same = np.ones(len(a), bool)
    for name in (*PLACE_FIELDS, "shard_metadata", *DESCRIPTION.names):
        x, y = (pc.binary_join(t[name], "\0") if pa.types.is_list(t[name].type) else t[name] for t in (a, b))
        same &= pc.coalesce(pc.equal(x, y), pc.and_(x.is_null(), y.is_null())).to_numpy()
    return same


def _compare(piece: tuple[Selection, Selection]) -> list[dict[str, Any]]:
    found = ((a.id, episode_differences(episode_data(a), episode_data(b))) for a, b in zip(*piece, strict=True))
    return [{"id": id, "differences": differences} for id, differences in found if differences]


def _pairs(selection: Selection) -> list[str]:
    index = selection.index
    return sorted(
        repr(row | {"dataset" + side: index.datasets[row["dataset" + side]].name for side in PAIR_SIDES})
        for rows in index.table(PAIRS).scan()
        for row in rows.drop_columns("id").to_pylist()
    )
