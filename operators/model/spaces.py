"""Gymnasium spaces as plain JSON values, and back. The names are Minari's, so its datasets read the same way."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import CorpusError, describe
from .columns import Array
from .schema import MAX_NESTING, MAX_ROW_BYTES

AnySpace = spaces.Space[Any]


def space_to_plain(space: AnySpace, *, compact: bool = True) -> dict[str, Any]:
    """A space as JSON values. With `compact`, a bound that is the same everywhere is one number."""

    def plain(member: AnySpace) -> dict[str, Any]:
        return space_to_plain(member, compact=compact)

    def bound(values: Array) -> object:
        if compact and values.size and (values == values.flat[0]).all():
            return values.flat[0].tolist()
        return values.tolist()

    dtype = str(space.dtype)
    match space:
        case spaces.Box():
            bounds = {"low": bound(space.low), "high": bound(space.high)}
            return {"type": "Box", "dtype": dtype, "shape": list(space.shape), **bounds}
        case spaces.Discrete():
            return {"type": "Discrete", "dtype": dtype, "start": int(space.start), "n": int(space.n)}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "dtype": dtype, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Text():
            lengths = {"max_length": space.max_length, "min_length": space.min_length}
            return {"type": "Text", **lengths, "charset": space.characters}
        case spaces.Dict():
            return {"type": "Dict", "subspaces": {str(key): plain(member) for key, member in space.spaces.items()}}
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [plain(member) for member in space.spaces]}
        case spaces.OneOf():
            return {"type": "OneOf", "subspaces": [plain(member) for member in space.spaces]}
        case spaces.Sequence():
            return {"type": "Sequence", "feature_space": plain(space.feature_space), "stack": space.stack}
        case spaces.Graph():
            edges = None if space.edge_space is None else plain(space.edge_space)
            return {"type": "Graph", "node_space": plain(space.node_space), "edge_space": edges}
    return {"type": "Other", "name": type(space).__name__}


def space_from_plain(plain: Any) -> AnySpace:
    """Undo `space_to_plain`. A kind that only its own package can make, as MiniGrid's missions, is a bare Space."""
    try:
        return _space(plain, 0)
    except (KeyError, TypeError, ValueError, AssertionError, AttributeError, OverflowError) as error:
        raise CorpusError(
            f"The dataset's metadata holds no valid space: {str(plain)[:200]} ({describe(error)}). "
            "The episodes can be read all the same."
        ) from error


def _space(plain: Any, depth: int) -> AnySpace:
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    match plain["type"]:
        case "Box":
            shape, dtype = tuple(plain["shape"]), np.dtype(plain["dtype"])
            if math.prod(shape) * dtype.itemsize > MAX_ROW_BYTES:
                raise ValueError("it is larger than a row may be")
            low, high = (np.full(shape, plain[side], dtype) for side in ("low", "high"))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            other_dtype = {} if plain.get("dtype", "int64") == "int64" else {"dtype": plain["dtype"]}
            return spaces.Discrete(plain["n"], start=plain.get("start", 0), **other_dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(plain["nvec"], plain.get("dtype", "int64"), start=plain.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(plain["n"])
        case "Text":
            return spaces.Text(plain["max_length"], min_length=plain["min_length"], charset=plain["charset"])
        case "Dict":  # Given as pairs, the keys keep their order.
            return spaces.Dict([(key, _space(member, depth + 1)) for key, member in plain["subspaces"].items()])
        case "Tuple":
            return spaces.Tuple([_space(member, depth + 1) for member in plain["subspaces"]])
        case "OneOf":
            return spaces.OneOf([_space(member, depth + 1) for member in plain["subspaces"]])
        case "Sequence":
            return spaces.Sequence(_space(plain["feature_space"], depth + 1), stack=plain["stack"])
        case "Graph":
            edges = plain["edge_space"] and _space(plain["edge_space"], depth + 1)
            return spaces.Graph(_space(plain["node_space"], depth + 1), edges)
    return spaces.Space()
