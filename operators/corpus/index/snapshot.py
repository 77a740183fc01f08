"""A snapshot: the one small file that says what a corpus holds at one version."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from ...errors import CorpusError, FormatVersionError, file_error
from ..files.file_ref import FileRef, checksum

FORMAT_VERSION = 2  # The highest that is read. A snapshot has the lowest that its features allow.
OVERLAYS = "overlays"
DIFFERENCES = "differences"
STACKS = "stacks"
_FEATURES = (OVERLAYS, DIFFERENCES, STACKS)


@dataclass(frozen=True)
class TablePart:
    """One Parquet file of a sorted table, with enough about it to leave it unread."""

    file: FileRef
    rows: int
    first: tuple[Any, ...]  # Sort keys of its first and last row.
    last: tuple[Any, ...]
    stats: dict[str, Any]

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> TablePart:
        return cls(FileRef(**plain["file"]), plain["rows"], tuple(plain["first"]), tuple(plain["last"]), plain["stats"])


@dataclass(frozen=True)
class Expiry:
    """What `gc` has given up. It is committed before any file is deleted, and never goes back."""

    version: int = 0  # The commit that set it.
    versions_before: int = 0
    spared: tuple[int, ...] = ()  # Earlier versions that a tag kept.
    files_until: float = 0.0  # Unreferenced files written up to then may be gone. Seconds, by the store's clock.

    def covers(self, version: int) -> bool:
        return version < self.versions_before and version not in self.spared


@dataclass(frozen=True)
class Snapshot:
    version: int = 0
    commit_id: str = ""
    committed_at: int = 0  # Microseconds since 1970. Later than the version before, unless that was wrong.
    operation: str = "create"
    summary: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, tuple[TablePart, ...]] = field(default_factory=dict)  # Each table's parts, or pages of them.
    next_dataset: int = 0  # These two never go back, so that no id is used twice.
    next_pair: int = 0
    layout: dict[str, Any] = field(default_factory=dict)
    capacity: dict[str, int] = field(default_factory=dict)  # The most `episodes`, `steps` and `bytes`.
    tags: dict[str, int] = field(default_factory=dict)
    expiry: Expiry = Expiry()
    features: tuple[str, ...] = ()  # What the corpus has used beyond version 1. None is ever taken back.

    @property
    def format_version(self) -> int:
        if self.features:
            return FORMAT_VERSION
        return 1

    def to_bytes(self) -> bytes:
        content = {"format_version": self.format_version, **asdict(self)}
        if not self.features:
            del content["features"]
        return _canonical(content | {"checksum": checksum(_canonical(content))})

    @classmethod
    def from_bytes(cls, data: bytes, where: object) -> Snapshot:
        try:
            content = json.loads(data)
            if content["format_version"] > FORMAT_VERSION:
                found = content["format_version"]
                reason = f"has format version {found}, and this rollmill reads up to version {FORMAT_VERSION}"
                raise file_error(FormatVersionError, where, reason, "Upgrade rollmill.")
            unknown = [name for name in content.get("features", ()) if name not in _FEATURES]
            if unknown:
                reason = f"uses the feature {unknown[0]!r:.80}, which this rollmill does not know"
                raise file_error(FormatVersionError, where, reason, "Upgrade rollmill.")
            if content.pop("checksum") != checksum(_canonical(content)):
                raise ValueError("its checksum does not match")
            del content["format_version"]
            content["tables"] = {
                name: tuple(map(TablePart.from_plain, parts)) for name, parts in content["tables"].items()
            }
            content["expiry"] = Expiry(**content["expiry"] | {"spared": tuple(content["expiry"]["spared"])})
            content["features"] = tuple(content.get("features", ()))
            return cls(**content)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            reason = f"is damaged, or is no rollmill snapshot ({error})"
            advice = "Restore it from a copy, or open an earlier version as CORPUS@VERSION."
            raise file_error(CorpusError, where, reason, advice) from error


def _canonical(content: dict[str, object]) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()
