import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.operators.containers.parquet.arrow import leaves, open_parquet, to_numpy
from rollmill.operators.errors import EpisodeError, SourceError
from rollmill.operators.storage import Location


def test_nested_lists_keep_shape_and_dtype():
    values = np.arange(24, dtype=np.int16).reshape(4, 3, 2)
    array = pa.array(values.tolist(), pa.list_(pa.list_(pa.int16(), 2)))
    np.testing.assert_array_equal(to_numpy(pa.chunked_array([array[1:2], array[2:]])), values[1:], strict=True)


def test_null_rows_are_gaps():
    assert to_numpy(pa.array([["a"], None, ["bc"]])).tolist() == [["a"], [None], ["bc"]]
    assert to_numpy(pa.array([1, None])).dtype == np.int64


def test_lists_of_unequal_length_stay_a_list():
    first, gap, last = to_numpy(pa.array([[1, 2], None, [3]]))
    assert (first.tolist(), gap, last.tolist()) == ([1, 2], None, [3])


def test_a_null_inside_a_list_is_refused():
    with pytest.raises(EpisodeError, match="null"):
        to_numpy(pa.array([[1, None]]))


def test_members_of_a_null_struct_are_null():
    found = dict(leaves("obs", pa.array([{"arm": {"q": 1}}, None])))
    assert {name: array.to_pylist() for name, array in found.items()} == {"obs/arm/q": [1, None]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-20], "without a readable footer"),
        (lambda data: b"", "without a readable footer"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<html>" * 9, "not a Parquet file"),
    ],
)
def test_a_bad_parquet_file_is_named_with_its_fault(tmp_path, damage, message):
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"x": [1]}), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SourceError, match=f"rows.parquet is .*{message}"):
        open_parquet(Location.parse(path))
