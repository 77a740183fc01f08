"""Save the columns of a corpus's one episode as .npz, as docs/format.md says to read them, and without rollmill."""

import json
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pyarrow.parquet as pq

# zarr would find the picture codecs of the rollmill that is installed here.
others = metadata.EntryPoints(
    point for each in metadata.distributions() if each.name != "rollmill" for point in each.entry_points
)
with mock.patch.object(metadata, "entry_points", others.select):
    import imagecodecs.zarr
    import zarr

PIXELS = {("uint8", 1): "gray", ("uint8", 3): "rgb24", ("uint8", 4): "rgba", ("uint16", 1): "gray16le"}


def frames(shard, column, clips, channels):
    (clip,) = clips
    with av.open(str(shard / column["details"]["path"] / f"{clip['file']}.mp4")) as video:
        found = [frame.to_ndarray(format=PIXELS[column["dtype"], channels]) for frame in video.decode(video=0)]
    return np.array(found)[clip["packet"] + clip["skip"] :][: clip["count"]]


def read(shard, name, column):
    (place,) = pq.read_table(shard / "episodes.parquet").to_pylist()
    rows, shape = place[f"length:{name}"], column["shape"]
    if column["kind"] == "table":
        values = np.array(pq.read_table(shard / "steps.parquet")[name][:rows].to_pylist(), column["dtype"])
    elif column["kind"] == "array":
        values = zarr.open_array(shard / column["details"]["path"], mode="r")[:rows]
    elif column["kind"] == "video":
        values = frames(shard, column, place[f"clips:{name}"], (*shape, 1)[2])
    else:  # Grey frames along the first axis.
        stack, firsts = place[f"stack:{name}"], np.arange(rows)
        for row, first in zip(stack["rows"], stack["firsts"], strict=True):
            firsts[row:] = first + np.arange(rows - row)
        values = frames(shard, column, stack["frames"], 1)[firsts[:, None] + np.arange(shape[0])]
    return values.reshape(rows, *shape)


def main(root, output):
    imagecodecs.zarr.register_codecs()
    tables = json.loads(max(root.glob("manifest/*.json")).read_text())["tables"]
    (shard,) = pq.read_table(root / tables["shards"][0]["file"]["path"]).to_pylist()
    columns = json.loads(shard["description"])["columns"]
    np.savez(output, **{name: read(root / "shards" / shard["id"], name, each) for name, each in columns.items()})


main(Path(sys.argv[1]), sys.argv[2])
assert "rollmill" not in sys.modules
