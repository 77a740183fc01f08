"""Running pieces, with those that an earlier job finished left out."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import TypeAlias

from ...operators.containers.zarr.store import ZarrStore
from ...operators.errors import StorageError
from ...operators.rechunk.files import Sizes, list_folder
from ...operators.rechunk.pieces import ArrayPiece, CopyPiece, Recode
from ...operators.storage import FileInfo, Location
from ...operators.storage.location import in_parallel
from ..runtime import Runtime
from .plan import ArrayPlan, intermediate_array

RechunkPiece: TypeAlias = ArrayPiece | CopyPiece

_BYTES_PER_SECOND = 200e6


class FolderWork:
    """The pieces that fill one folder. `then` is called once all their files are there."""

    def __init__(
        self, pieces: Iterable[RechunkPiece], target: Location, marks: Location, then: Callable[[Sizes], None]
    ) -> None:
        self._target, self._then = target, then
        self._sizes: Sizes = {}
        self.todo = {piece.mark: piece for piece in pieces}
        earlier = [marks / name for name in list_folder(marks) if marks / name in self.todo]
        if earlier:
            there = self._there()
            for mark, sizes in zip(earlier, in_parallel(lambda mark: json.loads(mark.read()), earlier), strict=True):
                if sizes.items() <= there.items():
                    self._sizes |= sizes
                    del self.todo[mark]

    def receive(self, piece: RechunkPiece, sizes: Sizes) -> None:
        self._sizes |= sizes
        del self.todo[piece.mark]
        self.finish_if_done()

    def finish_if_done(self) -> None:
        if self.todo:
            return
        holes = self._sizes.items() - self._there().items()
        if holes:
            raise StorageError(
                f"{self._target / min(holes)[0]} was written, and is now missing or of another size. On a cluster, "
                "every node has to see the same store. The old chunks are untouched: run again."
            )
        self._then(self._sizes)

    def _there(self) -> Sizes:
        return {key: file.size for key, file in list_folder(self._target).items()}


class ArrayRewrite:
    """The one or two passes that give an array its new chunks in `target`. `work` is a folder for this alone."""

    def __init__(
        self,
        store: ZarrStore,
        plan: ArrayPlan,
        target: Location,
        work: Location,
        check: bool,
        then: Callable[[Sizes], None],
        confirm: Callable[[], None] | None = None,
    ) -> None:
        assert plan.old
        assert plan.new
        self._then = then
        self._stored = {key: file.size for key, file in plan.chunk_files.items()}
        self._last = Recode(store.location, store.info, plan.old, plan.new, target, work / "done", check, confirm)
        self._first, self._is_ready = None, True
        between = intermediate_array(plan.old, plan.new)
        if between:
            folder, self._is_ready = work / "between", False
            self._first = replace(self._last, new=between, target=folder, marks=work / "done-between")
            self._last = replace(self._last, source=folder, info=FileInfo(folder.name, True), old=between)

    def first_pass(self) -> list[FolderWork]:
        def arrive(sizes: Sizes) -> None:
            self._stored, self._is_ready = sizes, True

        if self._first is None:
            return []
        return [self._batch(self._first, arrive)]

    def last_pass(self) -> list[FolderWork]:
        if not self._is_ready:
            return []
        return [self._batch(self._last, self._then)]

    def _batch(self, recode: Recode, then: Callable[[Sizes], None]) -> FolderWork:
        return FolderWork(recode.pieces(self._stored), recode.target, recode.marks, then)


def run_all(runtime: Runtime, rewrites: Sequence[ArrayRewrite], copies: Sequence[FolderWork] = ()) -> None:
    _run(runtime, [batch for rewrite in rewrites for batch in rewrite.first_pass()])
    _run(runtime, [*(batch for rewrite in rewrites for batch in rewrite.last_pass()), *copies])


def _run(runtime: Runtime, batches: list[FolderWork]) -> None:
    owners = {mark: batch for batch in batches for mark in batch.todo}
    pieces = [piece for batch in batches for piece in batch.todo.values()]
    for batch in batches:
        batch.finish_if_done()

    def receive(piece: RechunkPiece, sizes: Sizes) -> int:
        owners[piece.mark].receive(piece, sizes)
        return 1

    seconds = sum(piece.bytes for piece in pieces) / _BYTES_PER_SECOND
    runtime.run(methodcaller("run"), pieces, receive, total=len(pieces), unit="pieces", seconds=seconds)
