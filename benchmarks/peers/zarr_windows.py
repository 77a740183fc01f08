"""diffusion-policy's way to read windows from disk: slices of its ReplayBuffer. Runs with zarr 2 or 3."""

import json
import sys
import time

import zarr

request = json.load(sys.stdin)
data = zarr.open_group(request["source"], mode="r")["data"]
rows = {name: request["frames"] if name == "img" else request["horizon"] for name in request["arrays"]}
arrays = {name: data[name] for name in rows}
started = time.process_time()
for start in request["starts"]:
    window = {name: array[start : start + rows[name]] for name, array in arrays.items()}
print(time.process_time() - started)
