"""The fingerprints of the user's code among a dataset's settings.

Each is the name of a setting whose value is null, which a rollmill that knows no fingerprints takes for no setting.
"""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

from ...errors import ConflictError
from ...user_code.fingerprint import OVERRIDE, fingerprint

FAILED = "code_failed"  # In the report of a conversion.
_GIVEN, _NAMED = "fingerprint:given:", "fingerprint:named:"


def setting_for(role: str, code: object, *, is_named: bool = False) -> dict[str, None]:
    """`role` tells the code apart within its job, as "policy" does. `is_named` if it came as `module:attribute`.

    Code that a module names, unlike a closure or an object, may be mended after it has failed.
    """
    if is_named or (isinstance(code, FunctionType | type) and "<" not in code.__qualname__):
        return {f"{_NAMED}{role}={fingerprint(code)}": None}
    return {f"{_GIVEN}{role}={fingerprint(code)}": None}


def without_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith((_GIVEN, _NAMED))}


def has_named_code(settings: Mapping[str, Any]) -> bool:
    return any(key.startswith(_NAMED) for key in settings)


def has_failed(run: Mapping[str, Any] | None) -> bool:
    """Whether the latest job's error asked for the code to be mended."""
    return bool(run and (FAILED in run or run.get("status") in ("failed", "partial")))


def without_named_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(_NAMED)}


def with_code_of(asked: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings once a job has been let in. A run that began without fingerprints has them from then on."""
    return without_code(stored) | {key: None for key in asked if key.startswith((_GIVEN, _NAMED))}


def code_conflict(name: str, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> ConflictError | None:
    before, now = _fingerprints(stored), _fingerprints(asked)
    for role, digest in now.items():
        if before.get(role, digest) != digest:
            return ConflictError(
                f"Dataset {name!r} was made with another {role}. It has the same name, but its code or the values "
                f"that it uses differ: its fingerprint was {before[role]}, and is now {digest}.\nNothing was changed. "
                "Repeat the earlier one, choose another --name, or replace the dataset with --overwrite. If the "
                "difference cannot change an episode, such as a counter or another Python, go on by setting the "
                f"attribute {OVERRIDE} = {before[role]!r} on the function, class or object."
            )
    return None


def _fingerprints(settings: Mapping[str, Any]) -> dict[str, str]:
    found = [key.split(":", 2)[2].partition("=") for key in settings if key.startswith((_GIVEN, _NAMED))]
    return {role: digest for role, _, digest in found}
