"""`diff`: how the episodes of two corpora or snapshots differ, in values rather than layout."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..operators.capped_list import CappedList
from ..operators.corpus.comparing.exact import episode_differences
from ..operators.corpus.index.schemas import DESCRIPTION, PAIR_SIDES, PAIRS
from ..operators.corpus.reading.episode import episode_data
from ..operators.corpus.reading.locator import PLACE_FIELDS
from ..operators.corpus.reading.selection import Selection
from ..operators.model.columns import Array
from ..operators.pieces import cut
from .options.checking import DiffOptions
from .reports.checking import DiffReport, EpisodeDifferences
from .runtime import RunOptions, Runtime, status_of
from .runtime.job import job

_LISTED = 100
_PIECE_BYTES = 64 * 2**20
_BYTES_PER_EPISODE = 50_000  # What opening one costs.
_BYTES_PER_SECOND = 50e6


@job(DiffOptions)
def diff(options: DiffOptions) -> DiffReport:
    """Match episodes by id, and compare their order, index fields, metadata and values, and the preference pairs."""
    first, second = (Selection.open(url, options=options.storage_options) for url in (options.a, options.b))
    in_a, in_b, only_a, only_b = _match(first.table(), second.table())
    same_order = bool((np.diff(in_b) > 0).all())

    shared = len(in_a)
    rows_a = first.take(in_a).rows()
    costs = rows_a["bytes"].to_numpy() + _BYTES_PER_EPISODE
    if first.index.store.root == second.index.store.root:
        unsure = ~_same_rows(rows_a, second.take(in_b).rows())
        in_a, in_b, costs = in_a[unsure], in_b[unsure], costs[unsure]
    changed: CappedList[EpisodeDifferences] = CappedList(_LISTED)

    def pieces() -> Iterator[tuple[Selection, Selection]]:
        for run in cut(costs, _PIECE_BYTES):
            yield first.take(in_a[run]), second.take(in_b[run])

    def receive(piece: tuple[Selection, Selection], found: list[EpisodeDifferences]) -> int:
        changed.extend(found)
        return len(piece[0])

    with Runtime("diff", options.narrowed(RunOptions)) as runtime:
        runtime.require(reads=[first.index.store.root, second.index.store.root])
        runtime.run(_compare, pieces(), receive, total=len(costs), seconds=costs.sum() / _BYTES_PER_SECOND)
        same_pairs = _pairs(first) == _pairs(second)
        equal = same_order and same_pairs and not (changed.total or len(only_a) or len(only_b))
        report: DiffReport = {
            "status": status_of(faults=not equal),
            "equal": equal,
            "same": shared - changed.total,
            "changed": changed.total,
            "only_in_a": len(only_a),
            "only_in_b": len(only_b),
            "same_order": same_order,
            "same_pairs": same_pairs,
            "differences": changed.items + _only_in("first", only_a) + _only_in("second", only_b),
            **runtime.usage(),
        }
        return runtime.finish(report)


def _match(a: pa.Table, b: pa.Table) -> tuple[Array, Array, pa.Array, pa.Array]:
    """The places of the shared episodes in `a` and in `b`, and the ids that only `a` and only `b` have."""
    ids_a, ids_b = a["id"].combine_chunks(), b["id"].combine_chunks()
    keys_a, keys_b = ids_a, ids_b
    if any(pc.count_distinct(ids).as_py() < len(ids) for ids in (ids_a, ids_b)):  # The dataset tells two apart.
        keys_a, keys_b = _ids_with_datasets(a), _ids_with_datasets(b)
    places = pc.index_in(keys_a, keys_b)
    only_a = ids_a.filter(places.is_null())
    only_b = ids_b.filter(pc.invert(pc.is_in(keys_b, keys_a)))
    return np.flatnonzero(places.is_valid()), places.drop_null().to_numpy(), only_a, only_b


def _only_in(side: str, ids: pa.Array) -> list[EpisodeDifferences]:
    return [{"id": id, "differences": [f"only in the {side}"]} for id in ids[:_LISTED].to_pylist()]


def _ids_with_datasets(episodes: pa.Table) -> pa.Array:
    lengths = pc.utf8_length(episodes["dataset"]).cast(pa.string())
    return pc.binary_join_element_wise(lengths, episodes["id"], ":").combine_chunks()


def _same_rows(a: pa.Table, b: pa.Table) -> Array:
    """Which index rows are equal. In one corpus, so are their episodes, since files never change."""
    same = np.ones(len(a), bool)
    for name in (*PLACE_FIELDS, "shard_metadata", *DESCRIPTION.names):
        x, y = a[name], b[name]
        if pa.types.is_list(x.type):
            x, y = pc.binary_join(x, "\0"), pc.binary_join(y, "\0")
        same &= pc.coalesce(pc.equal(x, y), pc.and_(x.is_null(), y.is_null())).to_numpy()
    return same


def _compare(piece: tuple[Selection, Selection]) -> list[EpisodeDifferences]:
    found = ((a.id, episode_differences(episode_data(a), episode_data(b))) for a, b in zip(*piece, strict=True))
    return [{"id": id, "differences": differences} for id, differences in found if differences]


def _pairs(selection: Selection) -> list[str]:
    index = selection.index
    return sorted(
        repr(row | {"dataset" + side: index.datasets[row["dataset" + side]].name for side in PAIR_SIDES})
        for rows in index.table(PAIRS).scan()
        for row in rows.drop_columns("id").to_pylist()
    )
