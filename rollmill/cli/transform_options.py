"""The options that change episodes as they are converted."""

from typing import Annotated

from typer import Option

Keep = Annotated[list[str] | None, Option(metavar="PATTERN", help="Keep only these columns: a name, group or glob.")]
Drop = Annotated[list[str] | None, Option(metavar="PATTERN", help="Leave these columns out.")]
Rename = Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a column or a group.")]
Channels = Annotated[
    list[str] | None, Option(metavar="[PATTERN=]FROM:TO", help="Channel order: bgr:rgb, chw:hwc or hwc:chw.")
]
Crop = Annotated[
    list[str] | None, Option(metavar="[PATTERN=]HxW", help="Crop pictures at the centre, or at HxW+TOP+LEFT.")
]
Rotation = Annotated[
    list[str] | None,
    Option(
        metavar="[PATTERN=]FROM:TO",
        help="Convert the action's rotations: axis-angle, 6d, matrix, quaternion-wxyz, quaternion-xyzw, euler-xyz.",
    ),
]
Cast = Annotated[
    list[str] | None,
    Option(metavar="[PATTERN=]DTYPE", help="Cast, refusing loss. DTYPE:round rounds; DTYPE:255 multiplies first."),
]
Resize = Annotated[
    list[str] | None, Option(metavar="[PATTERN=]HxW", help="Resize pictures; depth and masks by nearest neighbour.")
]
Flip = Annotated[list[str] | None, Option(metavar="[PATTERN=]WAY", help="Flip pictures: vertical, horizontal or both.")]
ShiftActions = Annotated[int | None, Option(metavar="N", help="Pair observation t with action t + N.")]
Subsample = Annotated[int | None, Option(metavar="N", help="Keep every Nth step, summing the rewards between.")]
Transform = Annotated[
    list[str] | None,
    Option(metavar="MODULE:FUNCTION", help="Your own function of an episode. It returns None to leave one out."),
]
