"""Dividing episodes between training and validation."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pyarrow.compute as pc
import xxhash

from ..corpus.reading.selection import Selection
from ..errors import UsageError
from ..model.columns import Array
from ..model.step_runs import PIECE_SUFFIX, parent_key
from ..options import whole_number


def split(
    selection: Selection, validation: float, seed: int, max_train: int | None, by: Literal["position", "id"]
) -> tuple[Selection, Selection]:
    """The training and the validation episodes, each in the selection's order. Pieces go where their parent did."""
    if not isinstance(validation, int | float | np.number) or not validation <= 1:
        raise UsageError(
            f"Expected the share of episodes for validation, from 0 to 1; found {validation!r:.80}. "
            "The sources' own splits are in `corpus.splits`."
        )
    if by not in ("position", "id"):
        raise UsageError(f"Expected by='position' or by='id', found {by!r:.80}.")
    seed = whole_number("seed", seed)
    cap = len(selection)
    if max_train is not None:
        cap = whole_number("max_train", max_train)
    if by == "id":
        train, held_out = _by_id(selection.table()["id"].to_pylist(), validation, seed, cap)
    else:
        train, held_out = _by_position(_takes(selection), validation, seed, cap)
    return selection.take(np.sort(train)), selection.take(held_out)


def _by_id(ids: list[str], validation: float, seed: int, cap: int) -> tuple[Array, Array]:
    held_out = _fractions([parent_key(id) or id for id in ids], f"validation {seed}") < validation
    train = np.flatnonzero(~held_out)
    if len(train) > cap:
        train = train[np.argsort(_fractions(ids, f"cap {seed}")[train])[:cap]]
    return train, held_out


def _takes(selection: Selection) -> Array:
    """A number for each episode, counting from 0, which the pieces of one episode share."""
    if not any(pc.any(pc.ends_with(rows["key"], "]")).as_py() for rows in selection.row_blocks()):
        return np.arange(len(selection))
    ids = selection.table()["id"]
    parents = pc.replace_substring_regex(ids, PIECE_SUFFIX, "")
    groups = np.asarray(parents.combine_chunks().dictionary_encode().indices)
    is_piece = np.asarray(pc.not_equal(ids, parents))
    _, firsts = np.unique(groups, return_index=True)
    return np.unique(np.where(is_piece, firsts[groups], np.arange(len(ids))), return_inverse=True)[1]


def _by_position(takes: Array, validation: float, seed: int, cap: int) -> tuple[Array, Array]:
    total, count = int(takes.max(initial=-1)) + 1, 0
    if validation > 0 and total > 1:  # Then neither side is empty.
        count = min(max(1, round(total * validation)), total - 1)
    held_out = np.isin(takes, _draw(total, count, seed))
    train = np.flatnonzero(~held_out)
    if len(train) > cap:
        train = train[_draw(len(train), cap, seed)]
    return train, held_out


def _draw(total: int, count: int, seed: int) -> Array:
    return np.random.default_rng(seed).choice(total, count, replace=False)


def _fractions(ids: list[str], salt: str) -> Array:
    """A number from 0 up to 1 for each id, which depends on no other id."""
    hashes = np.array([xxhash.xxh3_64_intdigest(f"{salt} {id}".encode()) for id in ids], np.uint64)
    return (hashes >> np.uint64(11)) / 2.0**53


def named_splits(selection: Selection) -> dict[str, Selection]:
    """The splits that the sources came with. An episode may be in several, or in none."""
    return {name: selection.take(places) for name, places in split_places(selection).items()}


def split_places(selection: Selection) -> dict[str, Array]:
    """The ascending places of each named split's episodes."""
    splits = selection.rows()["splits"].combine_chunks()
    places, names = np.asarray(pc.list_parent_indices(splits)), splits.flatten()
    return {name: np.unique(places[np.asarray(pc.equal(names, name))]) for name in names.unique().to_pylist()}
