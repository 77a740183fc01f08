"""Picture codecs for stock zarr, found through the `zarr.codecs` entry points.

`imagecodecs.zarr` has codecs of the same names, but only from Python 3.12.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec

from .chunk import Codec, decode, encode, zarr_3_codecs


@dataclass(frozen=True)
class _PictureCodec(ArrayBytesCodec):
    """One of our picture codecs, as zarr calls it."""

    is_fixed_size = False
    codec: ClassVar[Codec]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls()

    def to_dict(self) -> dict[str, Any]:
        (config,) = zarr_3_codecs(self.codec, item_bytes=1)
        return config

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError("The size of an encoded picture is not fixed.")

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        out = np.empty(chunk_spec.shape, chunk_spec.dtype.to_native_dtype())
        decode(self.codec, chunk_data.to_bytes(), out)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(out)

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        return chunk_spec.prototype.buffer.from_bytes(encode(self.codec.with_defaults(), chunk_data.as_numpy_array()))


class Jpeg(_PictureCodec):
    codec = Codec("jpeg")


class Jpeg2000(_PictureCodec):
    codec = Codec("jpeg2000")


class JpegXl(_PictureCodec):
    codec = Codec("jpegxl")
