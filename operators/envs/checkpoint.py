"""A policy's weights: one file or a folder, identified by its content."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ..errors import SourceError
from ..storage import Location, ScratchFolder

_BLOCK_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    sha256: str

    @classmethod
    def at(cls, location: Location) -> Checkpoint:
        return cls(location, _read(location, None))

    def fetch(self, scratch: ScratchFolder) -> str:
        """A local path with the content that the job was planned with. Training may be overwriting the original."""
        copy = None
        if not self.location.is_local:
            copy = scratch.path / self.location.name
        if _read(self.location, copy) != self.sha256:
            raise SourceError(
                f"The checkpoint {self.location} changed while the job ran. What was finished is committed. Collect "
                "from a copy that stays as it is.",
                file=self.location,
                reason="changed while the job ran",
            )
        return str(copy or self.location.path)


def _read(location: Location, copy: Path | None) -> str:
    """The SHA-256 of a file; or of a folder's paths and files. It is copied on the way."""
    info = location.info()
    if info is None:
        raise SourceError(f"There is no checkpoint at {location}. Check the path.", file=location, reason="is missing")
    if not info.is_folder:
        return _read_file(location, info.size, copy)
    digest = hashlib.sha256()
    for file in sorted(location.files(), key=lambda file: file.name):
        content = _read_file(location / file.name, file.size, copy and copy / file.name)
        digest.update(f"{content} {file.name}\n".encode(errors="surrogateescape"))
    return digest.hexdigest()


def _read_file(location: Location, size: int, copy: Path | None) -> str:
    digest = hashlib.sha256()
    if copy:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(b"")
    for start in range(0, size, _BLOCK_BYTES):
        block = location.read(start, min(size, start + _BLOCK_BYTES))
        digest.update(block)
        if copy:
            with copy.open("ab") as file:
                file.write(block)
    return digest.hexdigest()
