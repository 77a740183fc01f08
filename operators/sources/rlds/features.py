"""TFDS's `features.json` as a flat list of leaves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import bad_content, bad_source, describe
from ...model.schema import MAX_NESTING, TEXT

_NUMBERS = {"bool", "float16", "float32", "float64"} | {f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_NOT_KINDS = ("pythonClassName", "description")
_SCALAR_DTYPES = {"text": TEXT, "classLabel": "int64"}
_DEFAULT_DTYPES = {"tensor": "", "image": "uint8"}


@dataclass(frozen=True)
class FeatureLeaf:
    """One array that every record declares."""

    key: str  # As in a record: `steps/observation/image`.
    kind: str  # `tensor`, `image`, or what was found instead.
    dtype: str = ""
    shape: tuple[int, ...] = ()  # -1 where it is unknown.
    encoding: str = "none"
    sequences: int = 0  # How many it lies in, `steps` included.
    optional: bool = False
    description: str = ""

    @property
    def unsupported(self) -> str | None:
        """Why it cannot be read, if so."""
        if self.kind not in ("tensor", "image"):
            return f"it is of the kind {self.kind!r}"
        if self.dtype not in (*_NUMBERS, TEXT) or self.encoding not in ("none", "bytes", "zlib"):
            return f"it has the dtype {self.dtype!r} and the encoding {self.encoding!r}"
        if len(self.shape) > MAX_NESTING // 2 or min(self.shape, default=0) < -1:
            return f"it declares the shape {self.shape}"
        if self.kind == "image" and len(self.shape) != 3:
            return f"it is an image of the shape {self.shape}"
        return None


def parse_features(document: Mapping[str, Any], where: object) -> list[FeatureLeaf]:
    if "featuresDict" not in document and "content" in document:
        raise bad_source(
            where,
            "is in the form of early TFDS releases, which is not read",
            "Write it again with a current tensorflow-datasets: builder.info.features.save_config(folder).",
        )
    try:
        leaves = list(_leaves("", document, 0, where))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise bad_source(where, f"does not describe features ({describe(error)})", "Restore it.") from error
    if not any(leaf.key.startswith("steps/") and leaf.sequences for leaf in leaves):
        raise bad_source(where, "has no sequence 'steps', so this TFDS dataset does not hold RLDS episodes")
    return leaves


def _leaves(key: str, node: Mapping[str, Any], sequences: int, where: object) -> Iterator[FeatureLeaf]:
    if key.count("/") + sequences > MAX_NESTING:
        raise bad_content(where, f"{key[:100]!r} is nested more than {MAX_NESTING} levels deep", "Flatten it.")
    kind = next((name for name in node if name not in _NOT_KINDS), "unknown")
    body = node.get(kind) or {}
    if kind == "featuresDict":
        for name, child in sorted(body.get("features", {}).items()):
            yield from _leaves(f"{key}/{name}" if key else name, child, sequences, where)
        return
    if kind == "sequence":
        yield from _leaves(key, {"description": node.get("description", "")} | body["feature"], sequences + 1, where)
        return
    common: dict[str, Any] = {"sequences": sequences, "description": str(node.get("description", ""))}
    if kind in _SCALAR_DTYPES:
        yield FeatureLeaf(key, "tensor", _SCALAR_DTYPES[kind], optional=bool(body.get("optional")), **common)
    elif kind in _DEFAULT_DTYPES:
        dtype = str(body.get("dtype", _DEFAULT_DTYPES[kind]))
        if dtype in ("string", "object"):
            dtype = TEXT
        shape = tuple(int(size) for size in body.get("shape", {}).get("dimensions", ()))
        encoding = str(body.get("encoding") or "none").lower()
        yield FeatureLeaf(key, kind, dtype, shape, encoding, optional=bool(body.get("optional")), **common)
    else:
        yield FeatureLeaf(key, kind, **common)
