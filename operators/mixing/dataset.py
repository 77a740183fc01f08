"""`mix`, and the dataset that it gives."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import NotFoundError, UsageError
from ..model.columns import Array
from ..model.schema import ColumnType
from ..options import ColumnPatterns, Place, StorageOptions, listed
from ..storage import Location
from ..training.dataset import IndexedDataset, Transform
from ..training.fitting import Modes
from ..training.normalizer import Normalizer
from .options import MixSettings, Part, PictureSize, naming_part
from .part_reader import PartReader
from .samples import MixedSamples
from .saving import mix_to_json, read_mix


def mix(
    parts: Mapping[str, Part],
    horizon: int = 1,
    pad_before: int = 0,
    pad_after: int = 0,
    *,
    first: Mapping[str, int] | None = None,
    offsets: Mapping[str, Sequence[int]] | None = None,
    widths: Mapping[str, int] | None = None,
    image_size: PictureSize | Mapping[str, PictureSize] | None = None,
    normalize: Modes | None = None,
    clip: float | None = None,
    fit_windows: int | None = 100_000,
    fields: ColumnPatterns = None,
    transform: Transform | None = None,
    batch_transform: Transform | None = None,
) -> Mix:
    """Windows of several robots in one form, as a map-style dataset. Vectors are made relative, normalised and padded.

    Options by column take names, groups or globs of the output columns. Those not listed are as in `Corpus.windows`.

    Args:
        widths: By column, the width to which vectors are padded with zeros.
        image_size: Height and width, or those by camera. A picture keeps its proportions, between bars of zeros.
        normalize: A mode of `Corpus.normalizer` for all vectors, or modes by column. Each part is fitted by itself.
        clip: Keep normalised values between minus and plus this.
        fit_windows: A part with more windows is fitted to a seeded draw of so many. None takes all.
    """
    extra = [name for name in listed(fields) if name not in ("dataset", "instruction")]
    settings = MixSettings(
        horizon, pad_before, pad_after, first, offsets, widths, image_size, normalize, clip, fit_windows, extra
    )
    return Mix(parts, settings, transform, batch_transform)


class Mix(IndexedDataset[MixedSamples]):
    """The samples of some parts, end to end. `rollmill.mix` makes one."""

    def __init__(
        self,
        parts: Mapping[str, Part],
        settings: MixSettings,
        transform: Transform | None,
        batch_transform: Transform | None,
    ) -> None:
        samples = MixedSamples(parts, settings)
        super().__init__(samples, transform, batch_transform, settings.fields, weights=samples.weights)
        self._saved = mix_to_json(parts, settings, samples)  # Now, as the caller may change what it passed.

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {len(reader.windows):,}" for name, reader in self._samples.readers.items())
        return f"<Mix of {len(self):,} samples ({parts}): {', '.join(self.columns)}>"

    @property
    def columns(self) -> dict[str, ColumnType]:
        """The output columns, with the type of a row."""
        return dict(self._samples.types)

    @property
    def normalizers(self) -> dict[str, Normalizer]:
        """Each part's, for its vectors once they are relative and before they are padded."""
        return {name: reader.normalizer for name, reader in self._samples.readers.items()}

    def restore(
        self, part: str, output: ArrayLike, observation: Mapping[str, Any] | None = None, *, column: str = "action"
    ) -> Array:
        """A policy's output as that robot's own action: without padding, in its units, and absolute.

        Args:
            output: Rows of `column` as samples have them, or a batch of those.
            observation: For relative actions, the robot's own row of each stored column that they are relative to.
        """
        reader = self._reader(part)
        with naming_part(part):
            return reader.restore(column, output, observation)

    def save_norm_stats(self, part: str, path: Place, storage_options: StorageOptions | None = None) -> None:
        """Write openpi's `norm_stats.json` for one part: its vectors once relative, with `action` named `actions`."""
        reader, found = self._reader(part), {}
        for name, stats in reader.statistics(reader.vectors, (0.01, 0.99)).items():
            figures = {"mean": stats.mean, "std": stats.std, "q01": stats.quantile(0.01), "q99": stats.quantile(0.99)}
            if np.isnan(stats.mean).any():
                raise UsageError(f"Part {part!r} has an element of {name!r} without any value. Leave that element out.")
            if name == "action" and "actions" not in reader.vectors:
                name = "actions"
            found[name] = {key: values.ravel().tolist() for key, values in figures.items()}
        Location.parse(path, storage_options).write(json.dumps({"norm_stats": found}, indent=1).encode())

    def save(self, path: Place, storage_options: StorageOptions | None = None) -> None:
        """Write the settings, snapshots, episodes and normalizers as JSON. Transforms are code, and are left out."""
        Location.parse(path, storage_options).write(self._saved.encode())

    @classmethod
    def load(
        cls,
        path: Place,
        storage_options: StorageOptions | None = None,
        *,
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
    ) -> Mix:
        """The mix that was saved, over the same snapshots. `storage_options` serve the file and the corpora."""
        return cls(*read_mix(Location.parse(path, storage_options), storage_options), transform, batch_transform)

    def _reader(self, part: str) -> PartReader:
        if part not in self._samples.readers:
            raise NotFoundError(f"The mix has no part {part!r}. It has {', '.join(self._samples.readers)}.")
        return self._samples.readers[part]
