"""How an episode began, kept in its metadata so that it can be played again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ..errors import EpisodeError
from ..model.json_values import to_plain
from ..options import is_whole_number
from .episode_buffer import EpisodeBuffer
from .rules import Warn

OPTIONS, RANDOM_STATE, NO_RESET = "reset_options", "random_state", "began_without_reset"

# The seed and options of a reset; and if it had no seed, the state of the environment's generator before it.
Origin: TypeAlias = tuple[int | None, object, str | None]


def random_state(env: Any) -> str | None:
    """The state of an unwrapped environment's `np_random`, where that is Gymnasium's usual generator."""
    generator = getattr(env.np_random, "bit_generator", None)
    if type(generator) is not np.random.PCG64:
        return None
    state = generator.state
    return f"{state['state']['state']:x}:{state['state']['inc']:x}:{state['has_uint32']:x}:{state['uinteger']:x}"


def restore_random_state(env: Any, text: str) -> None:
    state, increment, has_spare, spare = (int(part, 16) for part in text.split(":"))
    env.np_random.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": state, "inc": increment},
        "has_uint32": has_spare,
        "uinteger": spare,
    }


def note_origin(take: EpisodeBuffer, origin: Origin | None, warn: Warn) -> None:
    if origin is None:
        take.metadata[NO_RESET] = True
        return
    _, options, state = origin
    if state:
        take.metadata[RANDOM_STATE] = state
    if isinstance(options, Mapping) and options:
        take.metadata[OPTIONS] = storable_options(options, warn)


def storable_options(options: Mapping[str, object], warn: Warn) -> dict[str, Any]:
    stored = {}
    for key, value in options.items():
        try:
            stored[key] = to_plain(value)
        except EpisodeError:
            warn(f"option {key}", f"The reset option {key!r} cannot be stored as JSON, and is left out.")
    return stored


def storable_seed(seed: Any, warn: Warn) -> int | None:
    if seed is None:
        return None
    if not is_whole_number(seed, 0, 2**64 - 1):
        warn("seed", f"The seed {seed!r:.80} is left out: one must be a whole number from 0 to 2**64 - 1.")
        return None
    return int(seed)
