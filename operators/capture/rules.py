"""What becomes of values that cannot be stored: an info is left out with a warning, and anything else is an error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..codecs.stacks import Stacking
from ..corpus.shards.description import ColumnStorage
from ..corpus.shards.layout import Layout
from ..errors import EpisodeError
from ..model.schema import ColumnType, check_names
from ..model.spaces import AnySpace
from .stacking import declared_shapes

# Told a subject and a message. A subject is worth one message.
Warn: TypeAlias = Callable[[str, str], object]

DEFAULT_FPS = 30
_COSTLY_BYTES_PER_HOUR = 5e9


class ColumnRules:
    """Checks the columns that an environment's values have become."""

    def __init__(self, spaces: tuple[AnySpace, AnySpace] | None, fps: float | None, warn: Warn) -> None:
        self.fps = fps or DEFAULT_FPS
        self._warn = warn
        self._shaped = {}
        if spaces:
            self._shaped = declared_shapes(*spaces)
        self._good_names: set[tuple[str, ...]] = set()

    def refuse(self, name: str, problem: str) -> None:
        if not name.startswith("info"):
            raise EpisodeError(
                f"{name!r} {problem}; expected numbers, text or arrays of those. Convert it in a wrapper."
            )
        self._warn(name, f"{name!r} {problem}, which cannot be stored. Such values are left out; the rest is recorded.")

    def check_shape(self, name: str, type: ColumnType) -> None:
        if type.shape is None and name in self._shaped:
            raise EpisodeError(
                f"{name!r} changes its shape from step to step, but its space declares one shape. "
                "Keep to that shape, or declare a Sequence space."
            )

    def bad_names(self, names: tuple[str, ...]) -> Sequence[str]:
        """The infos to leave out, since their names could not be read back."""
        if names in self._good_names:
            return ()
        try:
            check_names(names)
            self._good_names.add(names)
            return ()
        except EpisodeError:
            kept = [name for name in names if not name.startswith("info")]
        check_names(kept)
        for name in [name for name in names if name not in kept]:
            try:
                check_names([*kept, name])
                kept.append(name)
            except EpisodeError as error:
                self._warn(name, f"{name!r} is left out, and the rest is recorded: {error}")
        return [name for name in names if name not in kept]

    def warn_if_no_codec_fits(self, name: str, storage: ColumnStorage, layout: Layout) -> None:
        """Depth and masks stay exact by design. That stacks and channels-first frames do is a surprise."""
        if not storage.type.is_picture or Stacking.of(storage.type):
            for message in layout.unmet_image_codecs({name: storage}):
                self._warn(f"codec of {name}", message)

    def warn_if_costly(self, lossless_bytes_per_step: float) -> None:
        hourly = lossless_bytes_per_step * self.fps * 3600
        if hourly > _COSTLY_BYTES_PER_HOUR:
            self._warn(
                "pictures",
                f"Lossless pictures will take about {hourly / 1e9:,.0f} GB an hour at {self.fps:g} steps a second. "
                "To store far less, give images='jpeg' or images='video' (--images on the command line).",
            )
