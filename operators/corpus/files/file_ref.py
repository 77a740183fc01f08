"""How a corpus names a file, and knows its content."""

from __future__ import annotations

import secrets
import time
from dataclasses import dataclass
from pathlib import Path

import xxhash


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def unique_name() -> str:
    """A name that no other attempt will choose. Later names sort last, which keeps index changes at the tail."""
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(8)}"


@dataclass(frozen=True)
class FileRef:
    path: str  # Relative to the corpus.
    size: int
    checksum: str

    @classmethod
    def of_local(cls, path: str, file: Path) -> FileRef:
        digest = xxhash.xxh3_64()
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
            return cls(path, stream.tell(), digest.hexdigest())
