"""What an export was made from, so that `--update` can tell which of its files still hold."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from ...errors import ConflictError, MissingFileError
from ...rechunk.files import list_folder
from ...storage import Location
from ..target import ExportPart, Target


@dataclass
class ExportRecord:
    """It holds no time and no path, so equal exports have equal records."""

    format: str
    digest: str  # Of all that decides the export.
    notes: dict[str, dict[str, str]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # Of its files.
    parts: dict[str, ExportPart] = field(default_factory=dict)  # By the digest of what decides them.

    @staticmethod
    def place(kind: type[Target], export: Location) -> Location:
        if kind.record_file:
            return export / kind.record_file
        return export.parent / f".{export.name}.made-from.json"

    @classmethod
    def of_export(
        cls, kind: type[Target], export: Location, file: Location, format: str, *, overwrite: bool
    ) -> ExportRecord | None:
        """That of a finished export. Without `overwrite`, one that is not known to be of this format is refused."""
        record = cls._read(file)
        if record and record.format == format:
            record._compare(export)
            return record
        if overwrite or not (record or kind.record_file):
            return None
        found = f"has no {kind.record_file}, so another tool or an earlier rollmill wrote it"
        if record:
            found = f"was exported as {record.format}"
        raise ConflictError(
            f"Expected an export as {format} to update, but {export} {found}. Nothing was written. "
            "To replace it, add --overwrite once."
        )

    @classmethod
    def _read(cls, file: Location) -> ExportRecord | None:
        """None if there is none that this version understands."""
        try:
            record = cls(**json.loads(file.read()))
            record.sizes = dict(record.sizes)
            record.parts = {digest: ExportPart(*part) for digest, part in record.parts.items()}
        except (MissingFileError, ValueError, TypeError, AttributeError):
            return None
        return record

    def write(self, file: Location) -> None:
        file.write(json.dumps(vars(self), sort_keys=True).encode())

    def _compare(self, export: Location) -> None:
        """Forget what rests on a file that has since been removed, or changed its size."""
        present = sizes_of(export)
        intact = {name for name, size in self.sizes.items() if present.get(name) == size}
        if len(intact) < len(self.sizes):
            self.digest = ""
        self.parts = {digest: part for digest, part in self.parts.items() if intact.issuperset(part.files)}


def sizes_of(export: Location) -> dict[str, int]:
    """Of a folder's files, or of one file under the empty name."""
    info = export.info()
    if info and not info.is_folder:
        return {"": info.size}
    return {name: file.size for name, file in list_folder(export).items() if not name.startswith(".rollmill")}
