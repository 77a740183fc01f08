"""Whatever `optimize --auto` may choose opens in zarr, pyarrow or FFmpeg. imagecodecs' part needs Python 3.12."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import rollmill
from rollmill.operators.corpus.shards.candidates import Trial, Verdict, corpus_candidates
from rollmill.operators.corpus.shards.layout import Layout
from rollmill.operators.model.columns import as_column
from rollmill.pipelines.optimize import auto

ROWS = 20
SHAPES = {
    "uint8": [(17, 21), (17, 21, 1), (17, 21, 3), (17, 21, 4), (4, 37, 41)],
    "uint16": [(17, 21)],
    "float32": [(17, 21), (300,), (1100,)],
    "int64": [(100,), (600,)],
}


def test_every_candidate_opens_without_rollmill(tmp_path, monkeypatch):
    columns, storages = {}, {}
    for dtype, shapes in SHAPES.items():
        for shape in shapes:
            values = np.random.default_rng(0).integers(0, 60_000, (ROWS, *shape)).astype(dtype)
            if len(shape) == 3 and shape[0] == 4:
                values[1:7, :-1] = values[0, -1]
                values[:7, -1] = values[0, -1]  # Some rows repeat the frames of the row before.
            for storage in corpus_candidates(Layout().storage_for("", as_column(values)), "size"):
                name = f"info/{len(columns)}"
                columns[name], storages[name] = values, storage
    with rollmill.Writer(tmp_path / "corpus", name="all") as writer:
        writer.add(columns | {"action": np.zeros(ROWS)})

    def choose(index, layout, column, *_):
        trial = Trial(storages[column.name], 1.0, 1.0)
        return Verdict([trial], trial, trial)

    monkeypatch.setattr(auto, "_search", choose)
    rollmill.optimize(tmp_path / "corpus", auto="size", workers=0, progress=False)
    stored = {each["name"]: each["codec"] for each in rollmill.info(tmp_path / "corpus")["datasets"][0]["columns"]}
    assert stored == {name: each.describe()["codec"] for name, each in storages.items()} | {"action": "parquet"}
    assert {"jpegxl:lossless", "video:ffv1", "delta:3", "blosc:zstd:5", "parquet:split"} <= set(stored.values())

    script = Path(__file__).with_name("read_shard.py")
    subprocess.run([sys.executable, script, tmp_path / "corpus", tmp_path / "read.npz"], check=True)
    with np.load(tmp_path / "read.npz") as found:
        for name, values in columns.items():
            np.testing.assert_array_equal(found[name], values, err_msg=str(storages[name]), strict=True)
