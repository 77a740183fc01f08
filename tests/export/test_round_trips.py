"""Convert, export to the same format, and convert again."""

import numpy as np
import pytest
from support.samples import SAMPLES

import rollmill

EXPORTS = {
    "minari": "again-v0",
    "robomimic": "again.hdf5",
    "replay-buffer": "again.zarr.zip",
    "preference": "again",
    "lerobot": "again",
    "rlds": "again",
}
CASES = [
    (name, format)
    for name, sample in SAMPLES.items()
    if (own := sample.about["format"]) in EXPORTS
    for format in [own, *["lerobot-v2.1"] * (own == "lerobot" and "depth" not in name)]
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), CASES)
def test_a_sample_survives(name, format, tmp_path):
    exported = tmp_path / EXPORTS[SAMPLES[name].about["format"]]
    rollmill.convert(SAMPLES[name].path, tmp_path / "first", workers=0)
    report = rollmill.export(tmp_path / "first", exported, format=format, workers=0)
    rollmill.convert(exported, tmp_path / "second", workers=0)

    first, second = rollmill.open(tmp_path / "first"), rollmill.open(tmp_path / "second")
    # LeRobot needs computed times, so measured ones go beside them.
    moved = {"info/timestamp": "info/recorded_timestamp"} if "timestamp" in report["filled"] else {}
    assert not report["left_out"].keys() - {"episode metadata"}
    for a, b in zip(first, second, strict=True):
        assert (a.seed, a.instruction, a.splits or b.splits) == (b.seed, b.instruction, b.splits)
        # A task that never changes comes back as the instruction alone.
        columns = [c for c in a if c in b or c != "info/task" or set(a[c]) != {b.instruction}]
        assert set(b.keys()) - set(moved.values()) == set(columns)
        for column in columns:
            np.testing.assert_array_equal(b.read(moved.get(column, column)), a[column], err_msg=column, strict=True)
        if format == "rlds":
            assert b.metadata | {"shard": 0, "record": 0} == a.metadata | {"shard": 0, "record": 0}
    assert first.pairs.table.drop_columns(["episode", "episode_2"]) == second.pairs.table.drop_columns(
        ["episode", "episode_2"]
    )
    lossy = [{c["name"] for c in rollmill.info(c.url)["datasets"][0]["columns"] if c["lossy"]} for c in (first, second)]
    assert lossy[0] == lossy[1], "encoded bytes were not copied"
