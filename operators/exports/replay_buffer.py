"""The ReplayBuffer of diffusion-policy and UMI."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from ..codecs.chunk import can_be_lossy
from ..containers.documents import lookup
from ..corpus.shards.layout import LOSSLESS
from ..errors import UsageError
from ..model.columns import Array, Column
from ..model.patterns import rule_for
from ..model.schema import is_under
from ..sources.lerobot.texts import INDEX_TEXTS
from .contents import DESCRIPTIONS, Notes, cast_hint, dense, joined, joined_type, unique_names
from .zarr_v2 import ZarrTarget

_LONGEST_KEY_BYTES = 200  # A disk takes names of 255.
_BARE_NUMBERS = "the format has no place for them, and one number may stand for different texts in different episodes"


class ReplayBufferTarget(ZarrTarget):
    def prepare(self, notes: Notes) -> None:
        contents = self.contents
        self._types = types = contents.arrays(notes)
        self._ends = np.cumsum(contents.num_steps, dtype=np.int64)
        actions = [name for name in types if is_under(name, "action")]
        keys = unique_names({name: _key(name) for name in types if name not in actions}, taken=["action"])
        self._columns = {f"data/{key}": [name] for name, key in keys.items()}
        if actions:
            self._columns["data/action"] = actions
        if not self._columns:
            raise UsageError("A ReplayBuffer holds arrays of numbers, and these episodes share none.")
        if len(actions) > 1:
            notes.changed["action"] = f"one vector of {', '.join(actions)}"
        self.arrays = {}
        for path, names in self._columns.items():
            type = joined_type([types[name] for name in names])
            self.arrays[path] = array = self.plan_array(names[0], type, int(self._ends[-1]))
            asked = rule_for(names[0], self.options.layout.images)
            if asked and asked.name not in (LOSSLESS, array.codec.name) and type.is_picture:
                why = f"is {type}{cast_hint(names[0], type)}"
                if can_be_lossy(type):
                    why = "looks like depth or a mask"
                notes.changed[names[0]] = f"kept lossless in spite of --images, as it {why}"
        contents.note_final_rows(notes, types)
        contents.note_left_out(notes, *DESCRIPTIONS)

    def rows(self, path: str, start: int, stop: int, notes: Notes) -> Sequence[Column]:
        first, last = np.searchsorted(self._ends, [start, stop - 1], side="right").tolist()
        parts = []
        for number, episode in self.contents.episodes(range(first, last + 1)):
            columns = [dense(episode, name, notes, self._types[name]) for name in self._columns[path]]
            for name in self._columns[path]:
                if lookup(episode.metadata, INDEX_TEXTS, name):
                    notes.left_out[f"the texts of {name}"] = _BARE_NUMBERS
            offset = int(self._ends[number]) - episode.num_steps
            column = joined(columns)
            parts.append(column.slice(max(0, start - offset), min(episode.num_steps, stop - offset)))
        return parts

    def small_arrays(self) -> dict[str, Array]:
        return {"meta/episode_ends": self._ends}


def _key(name: str) -> str:
    """Flat, and harmless as a file name."""
    if name == "observation":
        return "obs"
    key = re.sub(r"[^\w.-]|^\.", "_", name.removeprefix("observation/"))
    return key.encode()[:_LONGEST_KEY_BYTES].decode(errors="ignore")
