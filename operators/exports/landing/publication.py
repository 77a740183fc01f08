"""Publishing an export in a store that takes whole commits, as the Hugging Face Hub does."""

from __future__ import annotations

from pathlib import Path

from ...corpus.reading.selection import Selection
from ...errors import ConflictError, MissingFileError
from ...storage import Location, ScratchFolder
from ..card import data_card
from ..target import Target
from .record import ExportRecord

_CARD = "README.md"
_OUR_MARK = "\n<!-- rollmill writes this card again with each export. Remove this line to keep changes to it. -->\n"


class Publication:
    """The export is written to `draft`, below TMPDIR, and then becomes one commit with its data card."""

    def __init__(self, kind: type[Target], place: Location) -> None:
        self._kind, self._place = kind, place
        self._folder, self._entries = place, kind.entries
        self._scratch = ScratchFolder()
        self._files = self._scratch.path / "export"
        self.draft = Location.parse(self._files) / place.name  # Some formats name a dataset after its folder.
        if kind.is_one_file(place):
            self._folder, self._entries = place.parent, (place.name,)
        else:
            self._files = Path(self.draft.path)
        self._drafted_record = ExportRecord.place(kind, self.draft)
        # A repository has nothing beside it, so the record of a format with no place for one goes inside.
        self._record = kind.record_file or self._drafted_record.name
        self._base: Location | None = None  # The folder, at the commit that ours is to follow.
        self._earlier: list[str] = []

    @property
    def has_earlier(self) -> bool:
        return bool(self._earlier)

    def prepare(self, *, overwrite: bool, dry_run: bool) -> None:
        """Find out before any work whether it can be published. Only an earlier export's own files are replaced."""
        if not dry_run:
            self._folder.store.prepare_commit(self._folder.path)
        try:
            self._base = self._folder.pinned()
        except MissingFileError:
            if dry_run:
                return
            raise
        self._earlier = [file.name for file in self._base.files() if file.name.partition("/")[0] in self._entries]
        if self._earlier and self._kind.last_file not in ("", *self._earlier):
            raise ConflictError(
                f"{self._place} holds other files: it has {self._earlier[0]!r}, but is no such export. "
                "Choose a new repository or folder."
            )
        if self._earlier and not overwrite:
            raise ConflictError(
                f"{self._place} exists. Nothing was written. Replace it with --overwrite, or name another."
            )

    def earlier_record(self, format: str, *, overwrite: bool) -> ExportRecord | None:
        """What the published export was made from. Its parts are of no use, as a commit is drafted elsewhere."""
        if not (self._base and self._earlier):
            return None
        export = self._base
        if self._kind.is_one_file(self._place):
            export = self._base / self._place.name
        record = ExportRecord.of_export(self._kind, export, self._base / self._record, format, overwrite=overwrite)
        if record:
            record.parts = {}
        return record

    def publish(self, selection: Selection, format: str, *, progress: bool) -> str:
        """Returns the new revision."""
        assert self._base
        assert self._base.revision
        files = self._files
        if self._has_room_for_card(self._base / _CARD):
            card = data_card(selection, self._folder.name, tags=self._kind.card_tags)
            Location.parse(files / _CARD).write((card.text + _OUR_MARK).encode())
        outdated = list(self._earlier)
        if not self._kind.record_file:
            if self._drafted_record.exists():
                Location.parse(files / self._record).write(self._drafted_record.read())
            elif (self._base / self._record).exists():
                outdated.append(self._record)
        message = f"Export {len(selection):,} episodes of version {selection.index.snapshot.version} as {format}"
        revision = self._folder.store.commit(
            self._folder.path, files, message, base=self._base.revision, remove=outdated, progress=progress
        )
        self._move_tag(revision)
        return revision

    def confirm(self) -> None:
        """For an export that is up to date. The run that published it may have ended before it moved the tag."""
        assert self._base
        assert self._base.revision
        self._move_tag(self._base.revision)

    def _move_tag(self, revision: str) -> None:
        tag = self._kind.hub_tag()
        if tag:
            self._folder.store.tag(self._folder.path, tag, revision)

    def _has_room_for_card(self, card: Location) -> bool:
        return not card.exists() or _OUR_MARK.strip().encode() in card.read()

    def close(self) -> None:
        self._scratch.remove()
