"""How values are declared in `features.json`, and stored in a record."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...codecs.chunk import Codec
from ...codecs.pictures import picture_files
from ...containers.tfrecord.writing import Message, bytes_feature, float_feature, integer_feature
from ...model.columns import Array, Column
from ...model.schema import TEXT, ColumnType

STEPS = "steps"
NUMBERS, RAW, PICTURE = "none", "bytes", "picture"  # The first two are TFDS's encodings of a tensor.


@dataclass(frozen=True)
class RldsFeature:
    """One array of every record."""

    type: ColumnType
    form: str = NUMBERS
    codec: Codec | None = None  # For pictures that are not stored as JPEG. None is PNG.

    def encode(self, column: Column) -> Message:
        blocks = map(np.asarray, column.blocks())
        if self.form == PICTURE:
            return bytes_feature(file for span in column.spans() for file in picture_files(column, *span, self.codec))
        if self.form == RAW:
            return bytes_feature(row.tobytes() for block in blocks for row in block.astype("<f8"))
        if self.type.dtype == TEXT:
            return bytes_feature(text.encode() for block in blocks for text in block.reshape(-1).tolist())
        if self.type.numpy_dtype.kind == "f":
            return float_feature(blocks)
        return integer_feature(_small_blocks(blocks))

    def describe(self) -> dict[str, Any]:
        sizes = self.type.shape or ()
        if self.form == PICTURE:
            sizes = (*sizes, 1)[:3]
        body = {"dtype": self.type.dtype, "shape": {"dimensions": list(map(str, sizes))}}
        if self.form == PICTURE:
            return _node("image_feature.Image", image=body)
        if self.type == ColumnType(TEXT, ()):
            return _node("text_feature.Text", text={})
        if self.type.dtype == TEXT:
            body["dtype"] = "string"
        return _node("tensor_feature.Tensor", tensor=body | {"encoding": self.form})


def _small_blocks(blocks: Iterator[Array]) -> Iterator[Array]:
    """Packing integers takes up to a hundred bytes of memory for each."""
    for block in blocks:
        yield from np.array_split(block.reshape(-1), 1 + block.size // 2**18)


def fits_float32(values: Array) -> bool:
    """Whether a record's list of floats, which have 32 bits, holds these exactly."""
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32), values, equal_nan=True)


def describe_features(features: Mapping[str, RldsFeature], descriptions: Mapping[str, Any]) -> dict[str, Any]:
    """`features.json`, for features by their keys in a record."""
    root = _group()
    for key, feature in features.items():
        *path, name = key.split("/")
        group = root
        for part in path:
            group = group["featuresDict"]["features"].setdefault(part, _group())
        leaf = group["featuresDict"]["features"][name] = feature.describe()
        if isinstance(descriptions.get(key), str):
            leaf["description"] = descriptions[key]
    top = root["featuresDict"]["features"]
    top[STEPS] = _node("dataset_feature.Dataset", sequence={"feature": top[STEPS], "length": "-1"})
    return root


def _group() -> dict[str, Any]:
    return _node("features_dict.FeaturesDict", featuresDict={"features": {}})


def _node(kind: str, **body: object) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", **body}
