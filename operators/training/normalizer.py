"""Scaling columns for a network, and back."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..errors import NotFoundError, UsageError, describe
from ..model.columns import Array
from ..options import Place, StorageOptions
from ..storage import Location

_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Scaling:
    """How one column is scaled: stored × `scale` + `offset`, in float32. Both span a row's last axes."""

    mode: str
    scale: Array
    offset: Array
    limit: Array | None = None  # Scaled values are clipped to minus and plus this.

    def __post_init__(self) -> None:
        for name in ("scale", "offset"):
            object.__setattr__(self, name, np.asarray(getattr(self, name), np.float32))
        is_finite = np.isfinite(self.scale).all() and np.isfinite(self.offset).all()
        if self.scale.shape != self.offset.shape or not is_finite or not self.scale.all():
            raise UsageError("Expected a scale and an offset of one shape, finite in float32, and no scale of zero.")
        if self.limit is not None:
            object.__setattr__(self, "limit", np.broadcast_to(np.asarray(self.limit, np.float32), self.scale.shape))

    def to_plain(self) -> dict[str, Any]:
        plain = {"mode": self.mode, "scale": self.scale.tolist(), "offset": self.offset.tolist()}
        if self.limit is not None:
            plain["limit"] = self.limit.tolist()
        return plain

    def check(self, name: str, shape: tuple[int, ...] | None) -> None:
        if shape is None or shape[len(shape) - self.scale.ndim :] != self.scale.shape:
            raise UsageError(
                f"The normalizer of {name!r} is for values whose shape ends in {self.scale.shape}; found {shape}. "
                "Fit it to this data."
            )

    def normalize(self, values: ArrayLike) -> Array:
        scaled: Array = np.multiply(values, self.scale, dtype=np.float32)
        scaled += self.offset
        if self.limit is not None:
            scaled = np.clip(scaled, -self.limit, self.limit)
        return scaled

    def denormalize(self, values: ArrayLike) -> Array:
        restored: Array = np.subtract(values, self.offset, dtype=np.float32) / self.scale
        return restored


_Operation: TypeAlias = Callable[[Scaling, ArrayLike], Array]


class Normalizer(Mapping[str, Scaling]):
    """A `Scaling` for each of some columns."""

    def __init__(self, columns: Mapping[str, Scaling]) -> None:
        self._columns = dict(columns)

    def __repr__(self) -> str:
        return f"<Normalizer: {', '.join(f'{name} {scaling.mode}' for name, scaling in self.items())}>"

    def __getitem__(self, name: str) -> Scaling:
        if name not in self._columns:
            raise NotFoundError(f"The normalizer has no column {name!r}. It has {', '.join(self) or 'none'}.")
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def normalize(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Scale flat or nested columns with any leading axes. Those that it does not know pass through."""
        return self._apply_to_all(Scaling.normalize, values)

    def denormalize(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self._apply_to_all(Scaling.denormalize, values)

    def _apply_to_all(self, operation: _Operation, values: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(values, Mapping):
            raise UsageError(
                f"Expected a dict of columns, found {type(values).__name__}. "
                f"For one column, use normalizer[NAME].{operation.__name__}(values)."
            )
        # Passing everything through would hand a robot unscaled actions, with no sign of it.
        groups = {name.partition("/")[0] for name in self}
        if values and groups and not any(name.removeprefix("next_").partition("/")[0] in groups for name in values):
            raise UsageError(
                f"The normalizer is for {', '.join(self)}, and would change none of {', '.join(values)}. "
                "Give whole names, as in {'observation': observation}."
            )
        return {name: self._apply(operation, name, each) for name, each in values.items()}

    def _apply(self, operation: _Operation, name: str, values: Any) -> Any:
        scaling = self._columns.get(name) or self._columns.get(name.removeprefix("next_"))
        if scaling:
            scaling.check(name, np.shape(values))
            return operation(scaling, values)
        if isinstance(values, Mapping):
            return {key: self._apply(operation, f"{name}/{key}", each) for key, each in values.items()}
        if isinstance(values, tuple):
            return tuple(self._apply(operation, f"{name}/{key}", each) for key, each in enumerate(values))
        return values

    def to_json(self) -> str:
        columns = {name: scaling.to_plain() for name, scaling in self.items()}
        return json.dumps({"format": _FORMAT, "columns": columns}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, source: object = "The text") -> Normalizer:
        try:
            plain = json.loads(text)
            if plain["format"] != _FORMAT:
                raise ValueError(f"its format is {plain['format']!r}, and this rollmill reads {_FORMAT}")
            return cls({name: Scaling(**fields) for name, fields in plain["columns"].items()})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"{source} is not a saved normalizer ({describe(error)}). Fit and save one.") from error

    def save(self, path: Place, storage_options: StorageOptions | None = None) -> None:
        Location.parse(path, storage_options).write(self.to_json().encode())

    @classmethod
    def load(cls, path: Place, storage_options: StorageOptions | None = None) -> Normalizer:
        location = Location.parse(path, storage_options)
        return cls.from_json(location.read(), location)
