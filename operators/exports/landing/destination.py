"""Making room for an export, and putting it in the place of an earlier one only when it is whole.

One file replaces another in one step, through `Location.writing`. A folder's replacement is drafted in a work folder,
and lands in one of two ways:

- On a disk that can, the two folders change names in one step.
- Elsewhere the old export loses the file that readers look for, then the rest. The draft is copied in, that file last.
  The draft stays whole meanwhile, so the next run can always do this again.

An update's draft lacks the files that stay as they are. They are linked into it, or spared, as it lands.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Mapping, Set
from pathlib import Path

from ...errors import ConflictError, MissingFileError, UsageError
from ...rechunk.files import copy_in_stages, list_folder, remove_files, remove_half_written
from ...storage import Location, failures, local
from ..target import Places, Target
from .record import ExportRecord, sizes_of

UNFINISHED = ".rollmill-unfinished"
WORK = ".rollmill-work"
_PARTIAL = ".rollmill-partial"
_DRAFT = "new-"
_NOTICE = b"This export is not finished. Run the same command again.\n"


class ExportDestination:
    """The place that the user named, and the work folder that goes with it."""

    def __init__(self, kind: type[Target], location: Location) -> None:
        self.location = location
        self._kind = kind
        self.is_folder = not kind.is_one_file(location)
        self.work = location / WORK
        if not self.is_folder:
            self.work = _beside(location)
        self.has_earlier = False  # Whether a finished export is there. `check_free` finds out.
        self._was_finished = False
        self._stranded: Location | None = None  # A whole draft that an earlier run did not get to copy in.
        self._token = secrets.token_hex(8).encode()

    def check_free(self, corpus: Location, *, overwrite: bool) -> None:
        """`overwrite` replaces an export, never other files. What an interrupted export left needs no permission."""
        place = self.location
        if place.overlaps(corpus):
            raise UsageError(f"The destination {place} overlaps the corpus {corpus}. Choose a place beside it.")
        info = place.info()
        if info is None:
            return
        if info.is_folder and not self.is_folder:
            raise UsageError(f"{place} is a folder, and this export is one file. Give the name of a file.")
        if self.is_folder and not info.is_folder:
            raise UsageError(f"{place} is a file, and this export is a folder. Give a new or empty folder.")
        self.has_earlier = is_finished = True
        if self.is_folder:
            is_finished = self._inspect_folder()
        if is_finished and not overwrite:
            raise ConflictError(
                f"{place} exists. Nothing was written. Replace it with --overwrite, bring it up to date with --update, "
                "or name another."
            )
        self._was_finished = is_finished

    def earlier_record(self, format: str, *, overwrite: bool) -> ExportRecord | None:
        """What the export here was made from, as far as that still holds."""
        if not self._was_finished or self._stranded:
            return None
        file = ExportRecord.place(self._kind, self.location)
        return ExportRecord.of_export(self._kind, self.location, file, format, overwrite=overwrite)

    def _inspect_folder(self) -> bool:
        """Refuse a folder that is not an export's. Returns whether it holds one that was ever finished."""
        place, last_file, names = self.location, self._kind.last_file, self._names()
        others = names - {*self._kind.entries, UNFINISHED}
        if others:
            raise ConflictError(f"{place} holds other files, such as {min(others)!r}. Choose a new or empty folder.")
        self.has_earlier = (place / last_file).exists()
        if UNFINISHED not in names:
            if names and not self.has_earlier:
                raise ConflictError(
                    f"{place} holds other files: it has {min(names)!r}, but without {last_file} it is no such "
                    "export. Choose a new or empty folder."
                )
            return self.has_earlier
        for child in self.work.children():
            if child.name.startswith(_DRAFT) and (self.work / child.name / last_file).exists():
                self._stranded, self.has_earlier = self.work / child.name, True
        return self._stranded is not None

    def _names(self) -> set[str]:
        names = {child.name for child in self.location.children() if not local.is_half_written(child.name)}
        return names - {".DS_Store", WORK}

    def places(self, identity: str) -> Places:
        """Named for the job, so that a late worker of another job writes nothing into this one's files."""
        draft = self.location
        if self.is_folder and self.has_earlier:
            draft = self.work / f"{_DRAFT}{identity}"
        return Places(self.location, draft, self.work / f"scratch-{identity}")

    def recover(self) -> None:
        """Deal with what a killed run left, so that the last whole export is in its place."""
        if self._stranded:
            self._copy_in(self._stranded)
            self._stranded = None
        if not self.is_folder:
            self.location.remove_attempts()
            for child in self.location.parent.children():
                if child.name.startswith(f"{self.work.name}."):  # As version 0.1 named its temporary files.
                    (self.location.parent / child.name).remove_tree()
        elif self.location.is_local:
            _beside(self.location.resolved()).remove_tree()

    def clear(self) -> None:
        """Remove what is unfinished, to start afresh."""
        if self.is_folder and not self.has_earlier:
            self._empty()
        self.work.remove_tree()

    def claim(self) -> None:
        """Make the work folder this run's. An earlier run that is still going finds out before it finishes."""
        (self.work / "owner").write(self._token)
        beside = ExportRecord.place(self._kind, self.location)
        if not self._kind.record_file and beside.exists():
            beside.remove()  # It would describe what this run replaces.

    def check_claimed(self) -> None:
        if self._owner() != self._token:
            raise ConflictError(f"Another export to {self.location} has started, so this one stops. Run one at a time.")

    def abandon(self) -> None:
        """Give back the room that a draft takes, unless a later run has taken over."""
        if self._owner() in (self._token, None):
            self.work.remove_tree()

    def _owner(self) -> bytes | None:
        try:
            return (self.work / "owner").read()
        except MissingFileError:
            return None

    def keep(self, draft: Location, kept: Mapping[str, str]) -> None:
        """Give a draft that is not yet whole the earlier export's files, which are listed by their new names."""
        renamed = [name for name, old in kept.items() if name != old]
        draft.for_each(renamed, lambda name: (self.location / kept[name]).copy(draft / name))
        draft.sync_files(renamed)
        if kept:
            self._kept_file(draft).write(json.dumps([name for name, old in kept.items() if name == old]).encode())

    def _kept_file(self, draft: Location) -> Location:
        return self.work / f"kept-{draft.name}"

    def _kept(self, draft: Location) -> set[str]:
        try:
            return set(json.loads(self._kept_file(draft).read()))
        except MissingFileError:
            return set()

    def record_in(self, draft: Location, record: ExportRecord) -> None:
        """Give a finished draft its record, if the format has a place for one."""
        if not self._kind.record_file:
            return
        kept = self._kept(draft)
        record.sizes = sizes_of(draft)
        if kept:
            record.sizes |= {name: size for name, size in sizes_of(self.location).items() if name in kept}
        record.write(draft / self._kind.record_file)

    def record_beside(self, record: ExportRecord) -> None:
        """Leave the record of an export that has landed, if the format has no place for one."""
        if not self._kind.record_file:
            record.sizes = sizes_of(self.location)
            record.write(ExportRecord.place(self._kind, self.location))

    def land(self, draft: Location) -> None:
        """Make the finished draft the export."""
        if draft != self.location and not self._exchange(draft):
            self._copy_in(draft)
        self.work.remove_tree()
        if self.is_folder:
            remove_half_written(self.location)
            (self.location / UNFINISHED).remove()

    def _empty(self, sparing: Set[str] = frozenset()) -> None:
        (self.location / UNFINISHED).write(_NOTICE)
        (self.location / self._kind.last_file).remove()
        if sparing:
            names = [name for name in list_folder(self.location) if name.partition("/")[0] in self._kind.entries]
            remove_files(self.location, (name for name in names if name not in sparing))
            return
        for name in self._kind.entries:
            (self.location / name).remove_tree()

    def _exchange(self, draft: Location) -> bool:
        """Land in one step, if that is possible and takes nothing else away."""
        if not self.location.is_local or self._names() - {*self._kind.entries, UNFINISHED}:
            return False
        folder = self.location.resolved()
        aside = _beside(folder)
        try:
            if Path.cwd().is_relative_to(folder.path):  # The user's shell would be left in a removed folder.
                return False
            copy_in_stages(folder, draft, sorted(self._kept(draft)))
            shutil.copymode(folder.path, draft.path)
            os.rename(draft.path, aside.path)
        except OSError:  # It is a mount point, or the folder above is not ours.
            return False
        with failures.explained("write", self.location):
            if not local.exchange(aside.path, folder.path):
                os.rename(aside.path, draft.path)
                return False
            local.sync(folder.parent.path)
        aside.remove_tree()
        return True

    def _copy_in(self, draft: Location) -> None:
        folder, last_file = self.location, self._kind.last_file
        kept = self._kept(draft)
        names = [name for name in list_folder(draft) if name != last_file and name not in kept]
        self._empty(sparing=kept)
        copy_in_stages(draft, folder, names, [last_file])
        (folder / UNFINISHED).remove()  # From here on the draft is never used, so it may go in any order.


def _beside(place: Location) -> Location:
    return place.parent / f".{place.name}{_PARTIAL}"
