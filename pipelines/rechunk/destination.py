"""Rechunking into another store. Its documents are written last, so it does not open until it is whole."""

from __future__ import annotations

import posixpath
from functools import partial

from ...operators.errors import ConflictError, UsageError
from ...operators.rechunk.files import WORK, Sizes, copy_in_stages, list_folder, remove_files, remove_half_written
from ...operators.rechunk.pieces import copy_pieces
from ...operators.rechunk.tree import DOCUMENTS, ROOT_DOCUMENTS, Tree
from ...operators.storage import Location
from ...operators.storage.location import in_parallel
from ...operators.storage.zips import pack_zip
from ..runtime import Runtime
from .batches import ArrayRewrite, FolderWork, run_all
from .plan import REMAINING, REWRITTEN, ArrayPlan, digest

_CLAIM = f"{WORK}/claim"  # Says which job an unfinished destination belongs to.
_DRAFT = f"{WORK}/new"  # Where the replacement of a store is written, while that stays whole.


class RechunkDestination:
    def __init__(self, location: Location, source: Location, overwrite: bool) -> None:
        """Refuses a place that may not be written. A zip is put together in a folder beside it."""
        self.location = location
        self._is_zip = location.name.lower().endswith(".zip")
        self._folder = location
        if self._is_zip:
            self._folder = location.parent / f"{location.name}{WORK}"
        if location.overlaps(source):
            raise UsageError(f"{location} overlaps the source. To rechunk in place, give no destination.")
        info = location.info()
        names: set[str] = set()
        if info and info.is_folder:
            names = {child.name for child in location.children()}
        if (
            info is None
            or (info.is_folder and not self._is_zip and names <= {WORK})
            or (self._folder / _CLAIM).exists()
        ):
            return
        if info.is_folder == self._is_zip or (info.is_folder and not names & {*ROOT_DOCUMENTS, WORK}):
            raise ConflictError(f"{location} exists and is not a Zarr store. Give a new or empty place.")
        if not overwrite:
            raise ConflictError(f"{location} already holds a store. Replace it with --overwrite, or give a new place.")
        if not self._is_zip:
            self._folder = location / _DRAFT

    @property
    def notes(self) -> Location:
        return self._folder / WORK / "auto"

    def keep_choices(self, plans: list[ArrayPlan]) -> None:
        """For the run that goes on with this one's work."""
        for plan in plans:
            if plan.choice:
                plan.draft_note(self.notes).write(plan.choice.to_bytes())

    def run(self, runtime: Runtime, tree: Tree, plans: list[ArrayPlan], check: bool) -> bool:
        """Returns whether the store is whole."""
        folder, work = self._folder, self._folder / WORK
        changing = [plan for plan in plans if plan.outcome == REMAINING]
        unchanged = tree.others | {
            posixpath.join(plan.path, key): file
            for plan in plans
            for key, file in plan.files.items()
            if plan.outcome != REMAINING or key not in plan.chunk_files
        }
        self._claim(digest(f"{check} {[(plan.path, plan.identity) for plan in changing]}", unchanged))
        self.keep_choices(plans)
        runtime.require(reads=[tree.store.location], writes=[work])
        rewrites = [
            ArrayRewrite(tree.store, plan, folder / plan.path, work / str(number), check, partial(_note, plan))
            for number, plan in enumerate(changing)
        ]
        pieces = copy_pieces(
            tree.store, {key: file.size for key, file in unchanged.items()}, folder, work / "copied", check
        )
        copies = FolderWork(pieces, folder, work / "copied", lambda sizes: None)
        batches = []
        if copies.todo:
            batches.append(copies)
        run_all(runtime, rewrites, batches)
        if copies.todo or any(plan.outcome == REMAINING for plan in plans):
            return False
        remove_half_written(folder)
        *documents, root = tree.changed_documents({plan.path: plan.changes for plan in changing})
        in_parallel(lambda document: (folder / document[0]).write(document[1]), documents)
        (folder / root[0]).write(root[1])
        if self._is_zip:
            self._zip()
            _clear(folder, keeping=_CLAIM)
        elif folder != self.location:
            self._land(root[0])
            return True
        remove_files(work, [key for key in list_folder(work) if f"{WORK}/{key}" != _CLAIM])
        work.remove_tree()
        if self._is_zip:
            folder.remove_tree()
        return True

    def _claim(self, identity: str) -> None:
        """Keep what the same job left, and clear anything else."""
        claim = self._folder / _CLAIM
        if not claim.exists() or claim.read() != identity.encode():
            claim.write(b"")
            _clear(self._folder, keeping=_CLAIM)
            claim.write(identity.encode())

    def _land(self, root_document: str) -> None:
        """Copy the draft over the old store. It stays whole meanwhile, so the next run can do this again."""
        draft, place = self._folder, self.location
        keys = [key for key in list_folder(draft) if not key.startswith(f"{WORK}/") and key != root_document]
        chunks, documents = _chunks_and_documents(keys)
        _clear(place, keeping=f"{WORK}/")
        copy_in_stages(draft, place, chunks, documents, [root_document])
        (draft / _CLAIM).remove()  # From here on the draft is never used, so it may go in any order.
        (place / WORK).remove_tree()

    def _zip(self) -> None:
        files = sorted(list_folder(self._folder).items())
        sizes = [(key, file.size) for key, file in files if not key.startswith(f"{WORK}/")]
        pack_zip(self._folder, sizes, self.location)


def _clear(folder: Location, *, keeping: str) -> None:
    keys = [key for key in list_folder(folder, follow_links=False) if not key.startswith(keeping)]
    chunks, documents = _chunks_and_documents(keys)
    remove_files(folder, documents)  # First, as an array without its chunks would read as fill values.
    remove_files(folder, chunks)


def _chunks_and_documents(keys: list[str]) -> tuple[list[str], list[str]]:
    return (
        [key for key in keys if posixpath.basename(key) not in DOCUMENTS],
        [key for key in keys if posixpath.basename(key) in DOCUMENTS],
    )


def _note(plan: ArrayPlan, sizes: Sizes) -> None:
    plan.outcome, plan.new_bytes = REWRITTEN, sum(sizes.values())
