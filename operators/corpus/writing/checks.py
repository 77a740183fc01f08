"""The checks that a writer makes on request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import EpisodeError, UsageError
from ...model.columns import Array, ColumnLike, as_column
from ...model.episode import EpisodeData
from ...model.schema import ColumnType, is_under


def parse_schema(schema: Mapping[str, Any], prefix: str = "") -> dict[str, ColumnType]:
    """Each column as a dtype, a `(dtype, row shape)` pair, or anything with `dtype` and `shape`, such as a Box."""
    types: dict[str, ColumnType] = {}
    for key, spec in schema.items():
        name = prefix + key
        if isinstance(spec, Mapping):
            types |= parse_schema(spec, name + "/")
            continue
        try:
            if isinstance(spec, tuple | list):
                types[name] = ColumnType.of(*spec)
            elif isinstance(spec, str | type | np.dtype):
                types[name] = ColumnType.of(spec, ())
            else:
                types[name] = ColumnType.of(spec.dtype, spec.shape or ())
        except (TypeError, AttributeError) as error:
            raise UsageError(
                f"In the schema, {name!r} is {spec!r}; expected a pair such as ('float32', (7,))."
            ) from error
    return types


def first_nan(column: ColumnLike) -> int | None:
    """The first row that holds a NaN."""
    column = as_column(column)
    if column.type.numpy_dtype.kind not in "fc":
        return None
    for start, stop in column.spans():
        block = column.read(start, stop)
        if isinstance(block, list):
            rows = np.array([row is not None and np.isnan(row).any() for row in block])
        else:
            rows = np.asarray(np.isnan(np.ma.filled(block, 0)).any(axis=tuple(range(1, block.ndim))))
        if rows.any():
            return start + int(rows.argmax())
    return None


def _refuse_nan(columns: Mapping[str, ColumnLike]) -> None:
    for name, column in columns.items():
        row = first_nan(column)
        if row is not None:
            raise EpisodeError(f"{name!r} is NaN in row {row}, and NaN is not allowed. Mend it or leave it out.")


@dataclass(frozen=True)
class Checks:
    """What a writer demands of each episode."""

    schema: Mapping[str, ColumnType] | None = None
    allow_nan: bool = True
    require_end: bool = False

    def apply_to_steps(self, arrays: Mapping[str, Array]) -> None:
        """Check columns of T steps by N environments."""
        stored = {name: values for name, values in arrays.items() if not is_under(name, "next_observation")}
        self._check_types({name: ColumnType.of(values.dtype, values.shape[2:]) for name, values in stored.items()})
        if not self.allow_nan:
            _refuse_nan(arrays)

    def _check_types(self, types: Mapping[str, ColumnType]) -> None:
        if self.schema is None:
            return
        for name in {**self.schema, **types}:
            if types.get(name) != self.schema.get(name):
                raise EpisodeError(
                    f"The schema expects {name!r} to be {self.schema.get(name, 'absent')}, but it is "
                    f"{types.get(name, 'absent')}. Change the episode or the schema."
                )

    def apply(self, episode: EpisodeData) -> None:
        if self.schema is not None:
            self._check_types({name: as_column(column).type for name, column in episode.columns.items()})
        if not self.allow_nan:
            _refuse_nan(episode.columns)
        if self.require_end and not episode.is_complete():
            raise EpisodeError("An end flag is required, but neither 'terminated' nor 'truncated' is true at the end.")
