"""What a user says of a mix, and of each of its parts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import TypeAlias

from ..errors import NotFoundError, UsageError
from ..options import ColumnPatterns, CorpusView
from ..training.fitting import Modes
from ..training.normalizer import Normalizer

PictureSize: TypeAlias = Sequence[int]


@dataclass(frozen=True, eq=False)
class Part:
    """One robot's episodes in a mix.

    Args:
        view: A corpus, or a view of one.
        columns: For each output column, a stored one, a part of one (`action[:6]`), or a list of those to join.
            A camera that is left out, or None, is absent.
        weight: Its share of a stream, 1 by default. If no part has one, every sample comes once.
        stride: A window's rows lie so many steps apart.
        relative: Subtracts the window's first row of one output column from every row of another, as in
            `{"action[:6]": "state[:6]"}`.
        poses: The same for a position and a rotation, by composition: inverse(state) × action.
        rotation: The form of those rotations, as `rotations.convert` names it; or a form for each column.
        unscaled: Elements that normalising leaves as they are, such as `action[-1]` for a gripper.
        normalizer: To use in place of fitting one, such as the training mix's for validation.
    """

    view: CorpusView
    columns: Mapping[str, str | Sequence[str] | None]
    _: KW_ONLY
    weight: float | None = None
    stride: int = 1
    relative: Mapping[str, str] | None = None
    poses: Mapping[str, str] | None = None
    rotation: str | Mapping[str, str] | None = None
    unscaled: ColumnPatterns = None
    normalizer: Normalizer | None = None


@dataclass(frozen=True)
class MixSettings:
    """What holds for all parts. `mix` explains each."""

    horizon: int
    pad_before: int
    pad_after: int
    first: Mapping[str, int] | None
    offsets: Mapping[str, Sequence[int]] | None
    widths: Mapping[str, int] | None
    image_size: PictureSize | Mapping[str, PictureSize] | None
    normalize: Modes | None
    clip: float | None
    fit_windows: int | None
    fields: Sequence[str]


def check_part(part: Part) -> None:
    if not isinstance(part, Part):
        raise UsageError(f"Expected rollmill.Part(view, columns={{…}}), found {part!r:.80}.")
    if not isinstance(part.view, CorpusView):
        raise UsageError(f"Expected a corpus from rollmill.open, or a view of one; found {part.view!r:.80}.")
    for option in ("columns", "relative", "poses"):
        check_by_column(option, getattr(part, option))
    if not any((part.columns or {}).values()):
        raise UsageError("Expected columns= with a stored column for each output, such as {'action': 'action'}.")
    if part.weight is not None and not (isinstance(part.weight, Real) and 0 <= part.weight < math.inf):
        raise UsageError(f"Expected a weight of 0 or more, found {part.weight!r:.80}.")
    if not isinstance(part.normalizer, Normalizer | None):
        raise UsageError(f"Expected a normalizer from `mix.normalizers`, found {part.normalizer!r:.80}.")


def check_by_column(option: str, value: object) -> None:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise UsageError(f"Expected {option}= as a dict by column, found {value!r:.80}.")


@contextmanager
def naming_part(name: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, NotFoundError) as error:
        raise type(error)(f"Part {name!r}: {error}") from None
