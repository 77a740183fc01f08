"""A lab's own layout: a folder for each take, with a file of every kind."""

import json

import numpy as np
import simplejpeg

from support.sources import Written, frames, numbers
from support.videos import write_video

LAB_MAPPING = {
    "episodes": "day_*/take_*",
    "fps": 10,
    "instruction": "meta.json:task",
    "success": "meta.json:result.ok",
    "metadata": {"operator": "meta.json:operator"},
    "columns": {
        "action": "data.npz:actions",
        "observation/front": "front.mp4",
        "observation/wrist": "wrist/*.jpg",
        "observation/state": {"from": "joints.csv:j1,j2,j3", "time": "joints.csv:stamp"},
    },
}


def write_take(folder, seed, steps=6):
    """Joints come three times as fast as steps, on a clock that counts from 1970."""
    (folder / "wrist").mkdir(parents=True)
    actions, front, wrist = numbers(seed, steps, 2), frames(seed + 50, steps), frames(seed, steps)
    joints = numbers(seed + 100, 3 * steps, 3, dtype=np.float64)
    np.savez(folder / "data.npz", actions=actions, spare=np.zeros(2))
    write_video(folder / "front.mp4", front, crf="12")
    for row, frame in enumerate(wrist):
        (folder / f"wrist/{row + 7}.jpg").write_bytes(simplejpeg.encode_jpeg(frame, 95))
    lines = [f"{1.7e9 + row / 30:.6f},{','.join(map(str, values))}" for row, values in enumerate(joints)]
    (folder / "joints.csv").write_text("\n".join(["stamp,j1,j2,j3", *lines]))
    meta = {"task": f"task {seed}", "operator": "a", "result": {"ok": seed != 2}}
    (folder / "meta.json").write_text(json.dumps(meta))
    return {"action": actions, "observation/front": front, "observation/wrist": wrist, "observation/state": joints[::3]}


def write_lab(folder):
    takes = {"day_1/take_2": 1, "day_1/take_10": 2, "day_2/take_1": 3}
    episodes = [write_take(folder / name, seed) for name, seed in takes.items()]
    lossy = ("observation/front", "observation/wrist")
    tasks = [f"task {seed}" for seed in takes.values()]
    return Written(folder, episodes, folder / "day_1/take_10/data.npz", lossy, instructions=tasks)
