"""`edit`: any number of changes to a corpus, in one commit."""

from __future__ import annotations

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self, TypeAlias, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.annotating.dropping import ColumnDrop
from ...operators.corpus.commits import garbage
from ...operators.corpus.commits.capacity import evict
from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.commits.ids import refuse_shared
from ...operators.corpus.index import history
from ...operators.corpus.index.datasets import check_dataset_name
from ...operators.corpus.index.schemas import EPISODES, PAIR_SIDES, PAIRS, live
from ...operators.corpus.reading.flat_index import StepIndex
from ...operators.corpus.reading.selection import Selection
from ...operators.corpus.reading.where import index_columns
from ...operators.corpus.writing import edits, step_edits, trims
from ...operators.corpus.writing.trims import Trim, TrimPiece
from ...operators.errors import ConflictError, NotFoundError, StorageError, UsageError
from ...operators.model.columns import Array
from ...operators.model.episode import check_instruction
from ...operators.model.json_values import to_plain
from ...operators.model.step_runs import StepRuns
from ...operators.options import CorpusView, Ids, Place, StorageOptions, listed
from ...operators.query.conditions import select
from ...operators.units import parse_size
from ..reports.editing import EditCounts, EditReport
from ..runtime import RunOptions, Runtime
from .pending_trims import PendingTrims, in_stored_order, write_all

PairSide: TypeAlias = str | tuple[str, int, int]
Span: TypeAlias = tuple[int | None, int | None] | tuple[int | None, int | None, str | None]
DraftChange: TypeAlias = Callable[[Draft], object]

_KEEP: Any = object()


def edit(
    url: Place,
    *,
    dry_run: bool = False,
    storage_options: StorageOptions | None = None,
    address: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Edit:
    """Open the newest snapshot for editing. Leaving the `with` block commits everything, or after an error nothing.

    Trims and splits are written together at the end, on Ray if they are many.
    """
    run_options = RunOptions(address=address, workers=workers, progress=progress)
    return Edit(Chain(history.store_for_writing(url, storage_options)), dry_run, run_options)


class Edit:
    """Changes to a corpus, gathered for one commit.

    Each change sees those before it, and none of what others commit meanwhile. The commit keeps others' appends and
    compactions. It fails if they changed an episode that this edit touches.
    """

    def __init__(self, chain: Chain, dry_run: bool, run_options: RunOptions | None = None) -> None:
        self.report: EditReport | None = None  # What the commit did.
        self._chain, self._dry_run = chain, dry_run
        self._draft = Draft(chain.store, chain.snapshot)
        self._changes: list[tuple[str, DraftChange]] = []
        self._new_pairs: list[tuple[dict[str, Any], list[pa.Table]]] = []  # Applied together, which is far cheaper.
        self._trims = PendingTrims()
        self._run_options = run_options or RunOptions()
        self._is_open = True

    def delete(self, ids: Ids | None = None, *, where: str | CorpusView | None = None) -> int:
        """Delete episodes, with their preference pairs, and return how many. No job will add them again."""
        rows = self._rows(ids, where)
        self._apply_at_once("delete", lambda draft: edits.delete(draft, rows))
        return len(rows)

    def clear(self) -> int:
        """Delete every episode. The datasets stay."""
        return self.delete(where="true")

    def relabel(
        self,
        ids: Ids | None = None,
        *,
        where: str | CorpusView | None = None,
        instruction: str | None = _KEEP,
        success: bool | None = _KEEP,
        metadata: Mapping[str, Any] | None = None,
    ) -> int:
        """Label episodes, and return how many. `metadata` is merged into their own. None removes a label or a key."""
        given = {"instruction": instruction, "success": success}
        labels: dict[str, object] = {name: value for name, value in given.items() if value is not _KEEP}
        if not labels and not metadata:
            raise UsageError("Expected an instruction, a success label or metadata to set; found none.")
        check_instruction(labels.get("instruction"))
        if labels.get("success") not in (None, True, False):
            raise UsageError(f"Success must be True, False or None; found {success!r:.80}.")
        if not isinstance(metadata, Mapping | None):
            raise UsageError(f"Metadata must be a dict; found {metadata!r:.80}.")
        if labels.get("success") is not None:
            labels["success"] = bool(success)
        plain = to_plain(metadata or {})
        if ids is not None and where is None:
            ids = _distinct_ids(ids)
            pieces = [self._trims.piece(id) for id in ids]
            if ids and all(pieces):
                for id, piece in zip(ids, filter(None, pieces), strict=True):
                    self._trims.exchange(id, [piece.labelled(labels, plain)])
                self._apply_at_once("relabel", lambda draft: draft.counts.update(relabelled=len(pieces)))
                return len(ids)
        rows = self._rows(ids, where)
        revision = self._draft.time
        self._apply_at_once("relabel", lambda draft: edits.relabel(draft, rows, labels, plain, revision))
        return len(rows)

    def trim(self, id: str, start: int | None = None, stop: int | None = None) -> None:
        """Keep only the steps from `start` up to `stop` of an episode. Its id, labels and votes stay."""
        piece = self._piece(id)
        self._keep(id, piece, StepRuns.parse_span(start, stop, len(piece.runs), id))

    def keep_steps(self, id: str, mask: Sequence[bool] | Array) -> None:
        """Keep the steps of an episode for which `mask` is true, end to end. Its id, labels and votes stay."""
        piece = self._piece(id)
        self._keep(id, piece, StepRuns.parse_mask(mask, len(piece.runs), id))

    def split(self, id: str, spans: Iterable[Span]) -> list[str]:
        """Put an episode of each `(start, stop)` or `(start, stop, instruction)` in its place, and return their ids."""
        whole = self._piece(id)
        pieces = [_part(id, whole, span) for span in listed(spans)]
        ordered = sorted(pieces, key=lambda piece: piece.runs.start)
        if not pieces:
            raise UsageError(f"Expected at least one span to split {id!r} into. To be rid of it, delete it.")
        for before, after in pairwise(ordered):
            if after.runs.start < before.runs.stop:
                raise UsageError(f"The pieces {before.key!r} and {after.key!r} overlap. Give each step to one at most.")
        return self._trims.exchange(id, pieces)

    def set_metadata(self, dataset: str, /, **metadata: Any) -> None:
        """Set values of a dataset's metadata, such as `fps`. None removes a key. No later job undoes it."""
        entry, plain = self._draft.require_dataset(dataset), to_plain(metadata)
        if not plain:
            raise UsageError("Expected metadata to set, such as fps=30; found none.")
        fps = plain.get("fps")
        if fps is not None and not (type(fps) in (int, float) and 0 < fps < math.inf):
            raise UsageError(f"Expected fps to be a number of steps a second above zero; found {fps!r:.80}.")
        self._apply_at_once("amend", lambda draft: edits.set_metadata(draft, entry, plain))

    def rename_dataset(self, name: str, new_name: str) -> None:
        """Give a dataset another name, which its episodes' ids then start with."""
        entry = self._draft.require_dataset(name)
        check_dataset_name(new_name)

        def rename(draft: Draft) -> None:
            other = draft.dataset_named(new_name)
            if other and other.id != entry.id:
                raise ConflictError(f"{draft.store.root} already has a dataset {new_name!r}. Choose another name.")
            draft.put_datasets([replace(draft.still_there(entry), name=new_name)])
            draft.details["renamed"] = f"{name} to {new_name}"

        self._apply("rename", rename)

    def remove_dataset(self, name: str) -> None:
        """Remove a dataset with its episodes and pairs. It is forgotten, so a job can make it afresh."""
        entry = self._draft.require_dataset(name)

        def remove(draft: Draft) -> None:
            draft.remove_dataset(draft.still_there(entry))
            draft.details["dataset"] = name

        self._apply("remove", remove)

    def drop_columns(self, dataset: str, pattern: str | Sequence[str]) -> None:
        """Drop the columns that names, groups or globs match. Only the shards that hold one are written anew."""
        self._check_open()
        self._apply_trims()
        entry = self._draft.require_dataset(dataset)
        if not listed(pattern):
            raise UsageError("Expected the columns to drop, such as 'value' or 'info/*'; found none.")
        self._apply("drop", ColumnDrop(self._draft, entry, listed(pattern), self._draft.time).apply)

    def set_steps(self, index: StepIndex, columns: Mapping[str, Any]) -> None:
        """Assign to leaf columns at the steps that `corpus.steps[index]` would read. Values broadcast as in NumPy."""
        self._apply_trims()
        if not isinstance(columns, Mapping) or not columns:
            raise UsageError("Expected a dict of columns to assign, such as {'reward': 0.0}.")
        rewrite, revision = step_edits.assign(self._draft, index, columns), self._draft.time
        names = list(columns)
        self._apply("assign", lambda draft: step_edits.apply_assigned(draft, rewrite, names, revision))

    def remove_steps(self, start: int | None, stop: int | None) -> None:
        """Remove the steps of `corpus.steps[start:stop]`. An episode that is cut in the middle becomes two."""
        self._apply_trims()
        seen, remainders = trims.plan_cut(self._draft, start, stop)
        rewrite = trims.write_trims(self._draft, self._draft.time, False, remainders)
        self._apply("cut", lambda draft: trims.apply_cut(draft, seen, remainders, rewrite))

    def shrink(self, steps: int) -> None:
        """Keep only the first `steps` steps."""
        if operator.index(steps) < 0:
            raise UsageError(f"Expected 0 steps or more to keep, found {steps}.")
        self.remove_steps(steps, None)

    def set_capacity(
        self, *, episodes: int | None = None, steps: int | None = None, bytes: int | str | None = None
    ) -> None:
        """Make every commit, by any writer, drop the oldest episodes beyond these limits. With none, lift them."""
        limits = {"episodes": episodes, "steps": steps}
        if bytes is not None:
            limits["bytes"] = parse_size(bytes)
        capacity = {name: operator.index(limit) for name, limit in limits.items() if limit is not None}
        if any(limit < 1 for limit in capacity.values()):
            raise UsageError(f"Expected a capacity above zero, found {capacity}. To empty a corpus, clear it.")

        def limit(draft: Draft) -> None:
            draft.set(capacity=capacity)
            draft.details["capacity"] = ", ".join(f"{most} {name}" for name, most in capacity.items()) or "none"

        self._apply("capacity", limit)

    def add_pair(
        self,
        first: PairSide,
        second: PairSide,
        votes: Sequence[float] = (0, 0),
        priors: Sequence[Sequence[float]] | None = None,
    ) -> None:
        """Add a preference pair. A side is an episode's id, or `(id, start, stop)` for some of its steps."""
        self._check_open()
        pair, episodes = edits.judgement(votes, priors), []
        for suffix, side in zip(PAIR_SIDES, (first, second), strict=True):
            id, *span = (side,) if isinstance(side, str) else side
            episodes.append(self._rows(id, None))
            (row,) = episodes[-1].select(["dataset", "key", "num_steps"]).to_pylist()
            steps = row.pop("num_steps")
            if span and not (len(span) == 2 and 0 <= operator.index(span[0]) < operator.index(span[1]) <= steps):
                raise UsageError(f"Expected (id, start, stop) with 0 <= start < stop <= {steps}; found {side!r}.")
            row["start"], row["stop"] = map(int, span or (0, steps))
            pair |= {name + suffix: value for name, value in row.items()}
        self._new_pairs.append((pair, episodes))

    def update_votes(
        self, id: int, votes: Sequence[float] | None = None, priors: Sequence[Sequence[float]] | None = None
    ) -> None:
        """Replace the votes or priors of the pair with this `id` in `corpus.pairs.table`."""
        columns = edits.judgement(votes, priors)
        self._apply_trims()
        self._apply_new_pairs()
        pair = self._draft.table(PAIRS).get(operator.index(id))
        if pair is None:
            raise NotFoundError(f"{self._chain.store.root} has no pair {id}. `corpus.pairs.table` lists their ids.")
        self._apply("vote", lambda draft: edits.update_pair(draft, pair, columns))

    def commit(self) -> EditReport:
        """Publish the changes and end the edit. The report counts them, such as `deleted` and `pairs_dropped`."""
        self._check_open()
        try:
            self._apply_trims(is_last=True)
            self._apply_new_pairs()
        except BaseException:
            self._discard()
            raise
        finally:
            self._is_open = False

        def replay(draft: Draft) -> Draft:
            for _, change in self._changes:
                change(draft)
            return draft

        operations = {operation for operation, _ in self._changes}
        operation = operations.pop() if len(operations) == 1 else "edit"
        if self._dry_run:
            draft = self._draft
            evict(draft)
            self._discard()
            refuse_shared(draft)
        else:
            draft = self._chain.commit(operation, replay)
        counts = cast(EditCounts, {"deleted": 0, "evicted": 0, "pairs_dropped": 0, **draft.counts})
        self.report = {
            "status": "done",
            "version": self._chain.snapshot.version,
            "dry_run": self._dry_run,
            "changed": draft.snapshot != draft.base,
            **counts,
            "episodes": self._chain.index.total("episodes"),
        }
        return self.report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._is_open and failure is None:
            self.commit()
        elif self._is_open:
            self._is_open = False
            self._discard()

    def _discard(self) -> None:
        """Remove the shards that were never offered for commit. What cannot be removed now is left to `gc`."""
        with contextlib.suppress(StorageError):
            for shard in self._draft.new_shards:
                garbage.remove(self._chain.store, [file.path for file in shard.files.values()])

    def _selection(self, ids: Ids | None, where: str | CorpusView | None, *, may_be_all: bool = False) -> Selection:
        """Some of the episodes as they are now. Those of a view must be as it shows them."""
        if (ids is None) == (where is None) and not (may_be_all and ids is None):
            raise UsageError("Expected either --where SQL or --id ID (`where` or `ids`), to say which episodes.")
        self._apply_trims()
        everything = Selection.all(self._draft)
        if isinstance(where, CorpusView):
            rows = edits.unchanged(self._draft, select(everything, where).rows())
            ids = index_columns(rows, {id: entry.name for id, entry in self._draft.datasets.items()})["id"]
        if ids is None:
            return select(everything, where)
        return everything.take(everything.places_of(_distinct_ids(ids)))

    def _rows(self, ids: Ids | None, where: str | CorpusView | None) -> pa.Table:
        if ids is None or where is not None:
            return self._selection(ids, where).rows()
        wanted = _distinct_ids(ids)
        if any(id in self._trims for id in wanted):
            self._apply_trims()
        rows = live(self._draft.episodes_with_ids(wanted))
        names = {id: entry.name for id, entry in self._draft.datasets.items()}
        found = index_columns(rows, names)["id"].combine_chunks()
        places = pc.index_in(pa.array(wanted, pa.string()), found)
        if places.null_count or len(rows) > len(wanted):
            counts = Counter(found.to_pylist())
            Selection.all(self._draft).find(next(id for id in wanted if counts[id] != 1))  # Raises, saying why.
        return rows.take(places)

    def _piece(self, id: str) -> TrimPiece:
        """An episode as the trims that wait have left it."""
        self._check_open()
        if not isinstance(id, str):
            raise UsageError(f"Expected an episode's id such as 'dataset/key'; found {id!r:.80}.")
        piece = self._trims.piece(id)
        if piece is None:
            (row,) = self._rows(id, None).to_pylist()
            piece = self._trims.begin(id, row)
        return piece

    def _keep(self, id: str, piece: TrimPiece, runs: StepRuns) -> None:
        self._trims.exchange(id, [piece.narrowed(runs)])

    def _apply_trims(self, *, is_last: bool = False) -> None:
        self._check_open()
        waiting = self._trims.changes()
        if waiting:
            with Runtime("trim", self._run_options) as runtime:
                self._write_trims(waiting, runtime, self._run_options, is_last=is_last)
        self._trims = PendingTrims()

    def _write_trims(self, waiting: list[Trim], runtime: Runtime, options: RunOptions, *, is_last: bool) -> None:
        if not waiting:
            return
        ordered = in_stored_order(waiting)
        rewrite = write_all(runtime, options, self._draft, ordered, dry_run=self._dry_run and is_last)
        self._apply_at_once("trim", lambda draft: trims.apply_trims(draft, ordered, rewrite))

    def _apply(self, operation: str, change: DraftChange) -> None:
        self._apply_trims()
        self._apply_at_once(operation, change)

    def _apply_at_once(self, operation: str, change: DraftChange) -> None:
        """For a change that has nothing to do with the trims that wait."""
        self._check_open()
        self._apply_new_pairs()
        change(self._draft)
        self._changes.append((operation, change))

    def _apply_at_commit(self, operation: str, change: DraftChange) -> None:
        """For a last change that decides from the newest snapshot alone, and is too large to make twice."""
        if self._dry_run:
            change(self._draft)
        self._changes.append((operation, change))

    def _apply_new_pairs(self) -> None:
        if self._new_pairs:
            pairs = [pair for pair, _ in self._new_pairs]
            episodes = self._draft.table(EPISODES).concat([row for _, rows in self._new_pairs for row in rows])
            self._new_pairs = []
            self._apply_at_once("pair", lambda draft: edits.add_pairs(draft, episodes, pairs))

    def _check_open(self) -> None:
        if not self._is_open:
            raise UsageError("This edit has ended. Start another with rollmill.edit.")


def _part(id: str, whole: TrimPiece, span: Span) -> TrimPiece:
    if isinstance(span, str) or not isinstance(span, Sequence | np.ndarray) or len(span) not in (2, 3):
        raise UsageError(f"Expected each span as (start, stop) or (start, stop, instruction); found {span!r:.80}.")
    start, stop, *instruction = span
    piece = whole.part(StepRuns.parse_span(start, stop, len(whole.runs), id))
    if instruction in ([], [None]):
        return piece
    check_instruction(instruction[0])
    return piece.labelled({"instruction": instruction[0]}, {})


def _distinct_ids(ids: Ids) -> list[str]:
    given: Iterable[Any] = [ids]
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        given = ids.to_pylist()
    elif isinstance(ids, Iterable) and not isinstance(ids, str):
        given = ids
    distinct = {}
    for id in given:
        if not isinstance(id, str):
            raise UsageError(f"Expected episode ids such as 'dataset/key'; found {id!r:.80}.")
        distinct[id] = id
    return list(distinct)
