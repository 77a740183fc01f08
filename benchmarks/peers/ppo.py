"""Trains PPO once for each line read, which is a folder to record into or empty. Runs where PyTorch is installed."""

import sys
import time
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import rollmill

torch.set_num_threads(1)
steps = int(sys.argv[1])
for line in sys.stdin:
    output = line.rstrip("\n")
    started = time.process_time()
    envs = make_vec_env("CartPole-v1", 16, seed=0)
    if output:
        envs = rollmill.VectorRecorder(envs, Path(output, "corpus"), spool=Path(output, "spool"))
    PPO("MlpPolicy", envs, n_steps=128, batch_size=256, n_epochs=4, seed=0, device="cpu").learn(steps)
    envs.close()
    print(time.process_time() - started, flush=True)
