"""Remake docs/viewer.png from PushT episodes that a scripted policy plays. Needs the dev group and chromium."""

import sys
import tempfile
from pathlib import Path
from urllib.parse import urlencode

import gymnasium as gym
import numpy as np

import rollmill
from rollmill.viewer import Viewer

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support.browser import chromium  # noqa: E402

GOAL = np.array([256.0, 256.0])
CLEARANCE, STRIDE = 110, 22


def push_towards_goal(agent, block):
    """Circle to the far side of the block, then push."""
    behind, here = (np.arctan2(*(offset[::-1])) for offset in (block - GOAL, agent - block))
    turn = (behind - here + np.pi) % (2 * np.pi) - np.pi
    angle = here + np.clip(turn, -0.4, 0.4)
    target = block if abs(turn) < 0.5 else block + CLEARANCE * np.array([np.cos(angle), np.sin(angle)])
    way = target - agent
    return np.clip(agent + way * min(1, STRIDE / (np.linalg.norm(way) + 1e-9)), 0, 512).astype(np.float32)


def record(corpus):
    size = {"observation_width": 480, "observation_height": 480}
    env = gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos", max_episode_steps=120, **size)
    with env, rollmill.Writer(corpus, name="pusht", metadata={"fps": env.metadata["render_fps"]}) as writer:
        for seed in range(6):
            observation, info = env.reset(seed=seed)
            columns, ended = {"observation": [observation], "action": [], "reward": []}, False
            while not ended:
                action = push_towards_goal(observation["agent_pos"], info["block_pose"][:2])
                observation, reward, terminated, truncated, info = env.step(action)
                for rows, value in zip(columns.values(), (observation, action, reward), strict=True):
                    rows.append(value)
                ended = terminated or truncated
            writer.add(columns, key=f"episode_{seed}", seed=seed, instruction="Push the T onto the green target.")


with tempfile.TemporaryDirectory() as folder:
    corpus = Path(folder, "my-corpus")
    record(corpus)
    best = max(rollmill.open(corpus), key=lambda episode: episode.total_reward)
    with Viewer(corpus, port=0, edit=True) as viewer, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 810}, device_scale_factor=1.5)
        page.goto(f"{viewer.url}/episode?{urlencode({'id': best.id, 'step': 48})}", wait_until="networkidle")
        page.screenshot(path=ROOT / "docs/viewer.png")
