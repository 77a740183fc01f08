"""The options that change episodes as they are converted. `Transforms` reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from .declaration import Flag, KeyValues, OptionGroup
from .kinds import ColumnPatterns, PerColumn, UserCode


def _by_pattern(value: str, help: str) -> Flag:
    return Flag(f"[PATTERN=]{value}", help, repeated=True)


class TransformOptions(OptionGroup):
    _: KW_ONLY
    keep: Annotated[
        ColumnPatterns, Flag("PATTERN", "Keep only these columns: a name, group or glob.", repeated=True)
    ] = None
    drop: Annotated[ColumnPatterns, Flag("PATTERN", "Leave these columns out.", repeated=True)] = None
    rename: Annotated[PerColumn | None, Flag("OLD=NEW", "Rename a column or a group.", repeated=True)] = None
    channels: Annotated[PerColumn | None, _by_pattern("FROM:TO", "Channel order: bgr:rgb, chw:hwc or hwc:chw.")] = None
    crop: Annotated[PerColumn | None, _by_pattern("HxW", "Crop pictures at the centre, or at HxW+TOP+LEFT.")] = None
    rotation: Annotated[
        PerColumn | None,
        _by_pattern(
            "FROM:TO",
            "Convert the action's rotations: axis-angle, 6d, matrix, quaternion-wxyz, quaternion-xyzw, euler-xyz.",
        ),
    ] = None
    cast: Annotated[
        PerColumn | None, _by_pattern("DTYPE", "Cast, refusing loss. DTYPE:round rounds; DTYPE:255 multiplies first.")
    ] = None
    resize: Annotated[PerColumn | None, _by_pattern("HxW", "Resize pictures. HxW:pad keeps their shape.")] = None
    flip: Annotated[PerColumn | None, _by_pattern("WAY", "Flip pictures: vertical, horizontal or both.")] = None
    shift_actions: Annotated[int | None, Flag("N", "Pair observation t with action t + N.")] = None
    subsample: Annotated[int | None, Flag("N", "Keep every Nth step, summing the rewards between.")] = None
    resample: Annotated[
        float | str | None, Flag("[FROM:]FPS", "Change the rate of steps. FROM is by default the source's.")
    ] = None
    relative: Annotated[
        ColumnPatterns,
        Flag("PATTERN", "Changes that add up when steps are merged, such as action or action[:6].", repeated=True),
    ] = None
    transform: Annotated[
        UserCode | Sequence[UserCode] | None,
        Flag("MODULE:FUNCTION", "Your own function of an episode. It returns None to leave one out.", repeated=True),
    ] = None
    transform_kwargs: Annotated[
        Mapping[str, Any] | None, KeyValues("Arguments for your function.", takes_json=True)
    ] = None
    transform_version: Annotated[
        str | int | None, Flag("TEXT", "Your function's version, which then counts in place of its code.")
    ] = None
