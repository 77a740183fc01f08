"""How a column is encoded. The encoders and decoders are in `codecs`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..errors import UsageError

COMPRESSORS = ("zstd", "lz4", "blosc", "none")
VIDEO = "video"
DELTA = "delta"  # zstd of differences, for integers.


class _CodecSettings(NamedTuple):
    """What may follow a codec's name."""

    levels: range = range(0)
    default_level: int | None = None
    variants: tuple[str, ...] = ()  # The first is the default.

    def __str__(self) -> str:
        allowed = list(self.variants)
        if self.levels:
            allowed.append(f"a level from {self.levels[0]} to {self.levels[-1]}")
        return ", ".join(allowed) or "no setting"


_NO_SETTINGS = _CodecSettings()
_SETTINGS = {
    "zstd": _CodecSettings(range(-7, 23), 3),
    DELTA: _CodecSettings(range(-7, 23), 3),
    "blosc": _CodecSettings(range(10), 5, ("zstd", "lz4", "lz4hc", "zlib", "blosclz")),
    "jpeg": _CodecSettings(range(1, 101), 90, ("420", "422", "444")),
    "jpeg2000": _CodecSettings(range(1, 101), 50),
    VIDEO: _CodecSettings(range(64), 23, ("h264", "hevc", "av1", "vp9", "ffv1")),
}


@dataclass(frozen=True)
class Codec:
    """How a column is encoded. `level` and `variant` are None where unstated, as for bytes copied from a source."""

    name: str
    level: int | None = None  # Compression level, quality or CRF.
    variant: str | None = None  # Blosc's compressor, JPEG's chroma subsampling, or the video codec.
    bgr: bool = False  # Whether red and blue are exchanged inside the encoded bytes.

    @classmethod
    def parse(cls, text: str, names: tuple[str, ...]) -> Codec:
        """Read `name[:variant][:level]`, the last two in either order."""
        name, *settings = text.strip().lower().split(":")
        if name not in names:
            raise UsageError(f"Unknown codec {text!r}. Expected one of {', '.join(names)}.")
        level = variant = None
        allowed = _SETTINGS.get(name, _NO_SETTINGS)
        for setting in settings:
            if variant is None and setting in allowed.variants:
                variant = setting
            elif level is None and setting in map(str, allowed.levels):
                level = int(setting)
            else:
                raise UsageError(f"In {text!r}, found {setting!r}; {name} takes {allowed}.")
        return cls(name, level, variant)

    def with_defaults(self) -> Codec:
        allowed = _SETTINGS.get(self.name, _NO_SETTINGS)
        level, variant = self.level, self.variant
        if variant is None and allowed.variants:
            variant = allowed.variants[0]
        if variant == "ffv1":
            level = None
        elif level is None:
            level = allowed.default_level
        return Codec(self.name, level, variant, self.bgr)

    def satisfies(self, wanted: Codec) -> bool:
        """Whether this is the wanted codec in every setting that is stated."""
        return (
            self.name == wanted.name and wanted.level in (None, self.level) and wanted.variant in (None, self.variant)
        )

    @property
    def is_compressor(self) -> bool:
        return self.name in COMPRESSORS or self.name == DELTA

    @property
    def is_lossy(self) -> bool:
        return not self.is_compressor and self.variant not in ("ffv1", "lossless")

    def __str__(self) -> str:
        variant = None if self.variant == "420" else self.variant
        return ":".join(str(part) for part in (self.name, variant, self.level) if part is not None)
