"""Windows from LeRobot's own reader, with the decoder that is asked for. Runs in LeRobot's environment."""

import json
import os
import sys
import time

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

torch.set_num_threads(1)
request = json.load(sys.stdin)
seconds = {name: [row / request["fps"] for row in range(rows)] for name, rows in request["rows"].items()}
dataset = LeRobotDataset(
    "local/windows", root=request["source"], delta_timestamps=seconds, video_backend=request["backend"]
)
dataset[0]
started = time.process_time()
for start in request["starts"]:
    dataset[start]
print(time.process_time() - started)
