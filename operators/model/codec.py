"""How a column is encoded. The encoders and decoders are in `codecs`."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import UsageError

COMPRESSORS = ("zstd", "lz4", "blosc", "none")
PICTURE_CODECS = ("jpeg", "jpeg2000", "jpegxl")
VIDEO = "video"

# name: (lowest, default, highest) level.
_LEVELS = {"zstd": (-7, 3, 22), "blosc": (0, 5, 9), "jpeg": (1, 90, 100), "jpeg2000": (1, 50, 100), VIDEO: (0, 23, 63)}
_VARIANTS = {
    "blosc": ("zstd", "lz4", "lz4hc", "zlib", "blosclz"),
    "jpeg": ("420", "422", "444"),
    VIDEO: ("h264", "hevc", "av1", "vp9", "ffv1"),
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
        variants = _VARIANTS.get(name, ())
        levels = range(_LEVELS[name][0], _LEVELS[name][2] + 1) if name in _LEVELS else range(0)
        for setting in settings:
            if variant is None and setting in variants:
                variant = setting
            elif level is None and setting in map(str, levels):
                level = int(setting)
            else:
                allowed = [*variants, *([f"a level from {levels[0]} to {levels[-1]}"] if levels else [])]
                raise UsageError(f"In {text!r}, found {setting!r}; {name} takes {', '.join(allowed) or 'no setting'}.")
        return cls(name, level, variant)

    def with_defaults(self) -> Codec:
        level = _LEVELS[self.name][1] if self.level is None and self.name in _LEVELS else self.level
        level = None if self.variant == "ffv1" else level
        return Codec(self.name, level, self.variant or _VARIANTS.get(self.name, (None,))[0], self.bgr)

    def satisfies(self, wanted: Codec) -> bool:
        """Whether this is the wanted codec in every setting that is stated."""
        return (
            self.name == wanted.name and wanted.level in (None, self.level) and wanted.variant in (None, self.variant)
        )

    @property
    def is_compressor(self) -> bool:
        return self.name in COMPRESSORS

    @property
    def is_lossy(self) -> bool:
        return not self.is_compressor and self.variant != "ffv1"

    def __str__(self) -> str:
        variant = None if self.variant == "420" else self.variant
        return ":".join(str(part) for part in (self.name, variant, self.level) if part is not None)
