import struct

import imagecodecs
import numpy as np
import pytest
import simplejpeg

from rollmill.operators.codecs.encoded import EncodedColumn
from rollmill.operators.codecs.pictures import picture_column
from rollmill.operators.errors import EpisodeError


def column_of(files, **options):
    return picture_column(len(files), lambda a, b: [memoryview(file) for file in files[a:b]], **options)


@pytest.mark.parametrize(
    ("kind", "dtype", "channels"),
    [
        ("png", "uint8", (3,)),
        ("png", "uint8", (4,)),
        ("png", "uint16", ()),
        ("png", "uint16", (3,)),
        ("tiff", "uint16", ()),
        ("tiff", "float32", ()),
        ("tiff", "uint8", (3,)),
        ("bmp", "uint8", (3,)),
    ],
)
def test_lossless_files_keep_every_bit(kind, dtype, channels):
    frames = np.random.default_rng(0).integers(0, 60000, (3, 5, 7, *channels)).astype(dtype)
    found = column_of([getattr(imagecodecs, f"{kind}_encode")(frame) for frame in frames]).read(1, 3)
    np.testing.assert_array_equal(found, frames[1:], strict=True)


def test_jpeg_files_stay_encoded():
    file = simplejpeg.encode_jpeg(np.full((16, 24, 1), 90, np.uint8), colorspace="GRAY")
    column = column_of([file], channel_axis=True)
    assert isinstance(column, EncodedColumn)
    assert column.chunks(0, 1) == [file]
    assert column.read(0, 1).shape == (1, 16, 24, 1)


def test_exchanged_colours_are_put_right():
    assert column_of([imagecodecs.png_encode(np.uint8([[[1, 2, 3]]]))], bgr=True).read(0, 1).tolist() == [[[[3, 2, 1]]]]


def test_a_picture_of_another_size_is_named():
    files = [imagecodecs.png_encode(np.zeros((4, width), np.uint8)) for width in (4, 5)]
    with pytest.raises(EpisodeError, match=r"Row 1 .*uint8\[4, 5\].*uint8\[4, 4\]"):
        column_of(files).read(0, 2)


def test_absurd_sizes_are_refused_before_decoding():
    png = bytearray(imagecodecs.png_encode(np.zeros((4, 4), np.uint8)))
    png[16:24] = struct.pack(">II", 900_000, 900_000)
    entries = [struct.pack("<HHII", tag, 4, 1, 900_000) for tag in (256, 257)]
    for file in (png, b"II*\0\x08\0\0\0\x02\0" + b"".join(entries)):
        with pytest.raises(EpisodeError, match="declares 810 GB"):
            column_of([file])


@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_a_file_cut_short_is_refused(kind):
    file = getattr(imagecodecs, f"{kind}_encode")(np.random.default_rng(0).integers(0, 255, (32, 32), np.uint8))
    with pytest.raises(EpisodeError, match="Row 1 is not a readable"):
        column_of([file, file[: len(file) // 2]]).read(0, 2)
