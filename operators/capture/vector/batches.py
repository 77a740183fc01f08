"""Copying what a vector environment takes and gives, by column."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...errors import UsageError
from ...model.columns import Array
from ...model.schema import MAX_NESTING
from ..copying import NUMBERS, Copier, is_tensor, to_numpy
from ..stacking import Nesting
from .block import Leaves


class InfoPart(NamedTuple):
    """Infos that count for the same rows of a batch: those of `mask`, or all."""

    mask: Array | None
    leaves: Leaves


def is_mapping(value: object) -> bool:
    """Also true of a TensorDict."""
    return isinstance(value, Mapping) or (hasattr(value, "items") and hasattr(value, "keys"))


def host_array(values: Any) -> Array:
    """It may share the memory of `values`."""
    if is_tensor(values):
        return to_numpy(values)
    return np.asarray(values)


def by_key(infos: Sequence[Mapping[Any, Any] | None]) -> dict[Any, list[Any]]:
    """One info for each environment as a batch, with None where one lacks a key."""
    keys = dict.fromkeys(chain.from_iterable(filter(None, infos)))
    return {key: [(info or {}).get(key) for info in infos] for key in keys}


class BatchCopier(Copier):
    """Copies batches of `size` rows. A tensor is fetched from its device once."""

    __slots__ = ("size",)

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def leaves(self, name: str, batch: Any, form: Nesting = None, only: Array | None = None) -> Leaves:
        """The columns of a batch, or of `only` some of its rows."""
        if type(batch) is not np.ndarray:
            members = _members(batch, form)
            if members is not None and name.count("/") < MAX_NESTING:
                leaves: Leaves = {}
                for key, member in members.items():
                    leaves |= self.leaves(f"{name}/{key}", member, _form_in(form, key), only)
                return leaves
            if is_tensor(batch) or isinstance(batch, np.ndarray):
                batch = host_array(batch)
        if not self._is_batch(batch):
            raise UsageError(
                f"Expected {name!r} to hold a row for each of {self.size} environments, found "
                f"{type(batch).__name__} {getattr(batch, 'shape', repr(batch))!s:.80}."
            )
        if type(batch) is np.ndarray and batch.dtype.kind in "biufc" and type(form) is not dict:
            if only is None:
                values = batch.copy()
            else:
                values = batch[only]
            self.bytes += values.nbytes
            return {name: values}
        if only is None:
            return {name: self.copy(list(batch))}
        return {name: self.copy([batch[row] for row in only.tolist()])}

    def flags(self, name: str, batch: Any) -> Array:
        flags = host_array(batch).astype(bool).reshape(-1)
        if len(flags) != self.size:
            raise UsageError(
                f"Expected {name!r} to hold a flag for each of {self.size} environments, found {len(flags)}."
            )
        return flags

    def infos(self, infos: Any) -> list[InfoPart]:
        """A key counts only where its mask `_key` says so. A value that is no batch belongs to every environment."""
        parts = [InfoPart(None, {})]
        self._add_info("info", infos, parts[0], parts)
        return [part for part in parts if part.leaves]

    def _add_info(self, name: str, value: Any, part: InfoPart, parts: list[InfoPart]) -> None:
        if type(value) is not np.ndarray:
            if is_mapping(value) and name.count("/") < MAX_NESTING:
                self._add_members(name, dict(value.items()), part, parts)
                return
            if not isinstance(value, list | tuple):
                value = self.copy(value)
        if type(value) in NUMBERS or (type(value) is np.ndarray and not self._is_batch(value)):
            value = np.broadcast_to(value, (self.size, *np.shape(value)))
        elif not self._is_batch(value):
            value = [value] * self.size
        part.leaves.update(self.leaves(name, value))

    def _add_members(self, name: str, infos: dict[Any, Any], part: InfoPart, parts: list[InfoPart]) -> None:
        for key, value in infos.items():
            if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
                continue  # It is a mask.
            target = part
            if infos.get(f"_{key}") is not None:
                mask = self.flags(f"_{key}", infos[f"_{key}"])
                if not mask.all():
                    if part.mask is not None:
                        mask &= part.mask
                    target = InfoPart(mask, {})
                    parts.append(target)
            self._add_info(f"{name}/{key}", value, target, parts)

    def _is_batch(self, value: Any) -> bool:
        has_rows = isinstance(value, list | tuple) or (type(value) is np.ndarray and value.ndim > 0)
        return has_rows and len(value) == self.size


def _members(batch: Any, form: Nesting) -> dict[Any, Any] | None:
    """The batches that a batch consists of. A list holds one value for each row, even of a Dict or Tuple space."""
    if is_mapping(batch):
        return dict(batch.items())
    if type(batch) is tuple and type(form) is dict and list(form) == [str(place) for place in range(len(batch))]:
        return dict(enumerate(batch))
    return None


def _form_in(form: Nesting, key: object) -> Nesting:
    if type(form) is dict:
        return form.get(str(key))
    return None
