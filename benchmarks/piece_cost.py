"""`python -m benchmarks.piece_cost`: what one task of `convert` costs a worker, the store and the driver.

These are the figures behind the worked example in docs/cluster.md.
"""

from __future__ import annotations

import os
import pickle
import tempfile
import time
from collections import Counter
from pathlib import Path

import h5py
import numpy as np

import rollmill
from rollmill.pipelines.convert.piece import Converter
from rollmill.pipelines.convert.publish import ConvertPublisher

from .inputs import Proxy, running_server

EPISODES, FRAMES, SIDE = 128, 200, 84


def write_source(path: Path) -> None:
    noise = np.random.default_rng(0)
    scene = np.add.outer(np.arange(SIDE), np.arange(SIDE))[..., None] + noise.integers(0, 8, (FRAMES, SIDE, SIDE, 3))
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = "{}"
        for number in range(EPISODES):
            file[f"data/demo_{number}/actions"] = noise.normal(size=(FRAMES, 7))
            file[f"data/demo_{number}/obs/front_image"] = scene.astype(np.uint8)


def main() -> None:
    def watch(owner: type, name: str) -> None:
        def watched(*arguments: object) -> object:
            first, started = len(proxy.requests), time.process_time()
            result = original(*arguments)
            if requests := Counter(request.method for request in proxy.requests[first:]):
                sent = (
                    f", {len(pickle.dumps((arguments[1], result))) / 1e3:.0f} kB of plan and result" if result else ""
                )
                print(f"{owner.__name__}: {time.process_time() - started:.3f} s of CPU, {dict(requests)}{sent}")
            return result

        original = getattr(owner, name)
        setattr(owner, name, watched)

    with tempfile.TemporaryDirectory() as folder, running_server() as server, Proxy(server) as proxy:
        write_source(path := Path(folder, "demos.hdf5"))
        source = server.upload(path, f"{(bucket := server.new_bucket())}/demos.hdf5")
        print(f"{EPISODES} episodes, {path.stat().st_size / 1e6:.0f} MB. CPU time includes the counting proxy's.")
        os.environ.update(proxy.environment)
        watch(Converter, "__call__")
        watch(ConvertPublisher, "commit")
        rollmill.convert(source, f"{bucket}/corpus", task_size="1GB", workers=0, progress=False)
        stored = rollmill.info(f"{bucket}/corpus")
        print(f"{len(proxy.requests)} requests in all; {stored['bytes'] / 1e6:.0f} MB in {stored['shards']} shards")


if __name__ == "__main__":
    main()
