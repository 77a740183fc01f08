"""What a column of pictures shows: colour, depth or a mask. A user may state it, and the name is the default."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError
from ..options import PerColumn
from .patterns import matches, parse_rules, rule_for
from .schema import ColumnType, is_under

COLOUR, DEPTH, MASK = "colour", "depth", "mask"
METADATA_KEY = "column_roles"  # In a dataset's metadata, which every version carries along.

_SPELLINGS = {COLOUR: COLOUR, "color": COLOUR, DEPTH: DEPTH, MASK: MASK}
_MASK_WORDS = re.compile(r"mask|segment|label|(?<![a-z])seg(?![a-z])")
_COLOUR_WORDS = re.compile(r"(?<![a-z])(colou?r|rgb|bgr)(?![a-z])")
_DEPTH_DEVICES = re.compile(r"depth[_. -]?(camera|cam|sensor)")


@dataclass(frozen=True)
class Roles:
    """The roles that were stated for a dataset, by pattern. It answers for every column, stated or not."""

    stated: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, option: PerColumn | None) -> Roles:
        return cls(parse_rules(option, _parse_role))

    @classmethod
    def in_metadata(cls, metadata: Mapping[str, Any]) -> Roles:
        """Those of a dataset. Its metadata is also the user's, so what is no role is passed over."""
        stored = metadata.get(METADATA_KEY)
        if not isinstance(stored, Mapping):
            return cls()
        return cls({pattern: _SPELLINGS[role] for pattern, role in stored.items() if str(role) in _SPELLINGS})

    def as_metadata(self) -> dict[str, Any]:
        if not self.stated:
            return {}
        return {METADATA_KEY: dict(self.stated)}

    def of(self, name: str, type: ColumnType) -> str | None:
        """A column's role, or None if neither the user nor its name says."""
        return rule_for(name, self.stated) or _role_by_name(name, type)

    def must_stay_exact(self, name: str, type: ColumnType) -> bool:
        """Whether a column is depth or a mask, which is not blended, scaled or made lossy along with the rest."""
        return self.of(name, type) in (DEPTH, MASK)

    def __or__(self, newer: Roles) -> Roles:
        """These with newer statements on top, which replace those that they cover."""
        kept = {
            pattern: role
            for pattern, role in self.stated.items()
            if not any(matches(pattern, other) for other in newer.stated)
        }
        return Roles(kept | newer.stated)

    def renamed(self, new_names: Mapping[str, str]) -> Roles:
        """The same statements, for after some columns or groups have been renamed."""
        stated = {}
        for pattern, role in self.stated.items():
            prefix = max((old for old in new_names if is_under(pattern, old)), key=len, default=None)
            if prefix is None:
                stated[pattern] = role
            else:
                stated[new_names[prefix] + pattern[len(prefix) :]] = role
            for old, new in new_names.items():  # What leaves a pattern takes its role along.
                if old != pattern and matches(old, pattern) and new not in self.stated:
                    stated[new] = rule_for(old, self.stated) or role
        return Roles(stated)

    def unmatched(self, names: list[str]) -> Iterator[str]:
        """A warning for each pattern that names none of these columns."""
        for pattern in self.stated:
            if not any(matches(name, pattern) for name in names):
                yield f"The --role pattern {pattern!r} matches no column."


def merged_metadata(stored: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """A dataset's metadata with a later writer's on top. Roles add up, where any other value is replaced."""
    roles = Roles.in_metadata(stored) | Roles.in_metadata(newer)
    return {**stored, **newer, **roles.as_metadata()}


def names_colour_of_depth_camera(name: str) -> bool:
    """Whether `depth` only names the device, as in `depth_camera/color`. `depth/color` may be depth in colours."""
    rest, devices = _DEPTH_DEVICES.subn("/", name.lower())
    return bool(devices and DEPTH not in rest and _COLOUR_WORDS.search(rest) and not _MASK_WORDS.search(rest))


def _role_by_name(name: str, type: ColumnType) -> str | None:
    lowered = name.lower()
    if DEPTH in lowered:
        if _has_colour_channels(type) and names_colour_of_depth_camera(name):
            return COLOUR
        return DEPTH
    if _MASK_WORDS.search(lowered):
        return MASK
    return None


def _has_colour_channels(type: ColumnType) -> bool:
    shape = type.shape or ()
    return len(shape) == 3 and (shape[2] in (3, 4) or shape[0] in (3, 4))


def _parse_role(text: object) -> str:
    role = _SPELLINGS.get(str(text).strip().lower())
    if role is None:
        raise UsageError(f"Expected the role colour, depth or mask, as in observation/range=depth; found {text!r:.80}.")
    return role
