"""Record demonstrations as an operator would: start, drive, stop, then judge the take.

    python examples/teleoperate.py demos

A script stands in for the person, and a drawing for the robot. Replace `Arm` and `Operator` with your own.
"""

import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rollmill

TARGETS = {"left": (0.2, 0.5), "right": (0.8, 0.5)}
SIZE = 64


class Arm(gym.Env):
    """A gripper over a table, seen by colour and depth cameras. Like a real robot, it never ends by itself."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8),
        depth=spaces.Box(0, 1000, (SIZE, SIZE), np.uint16),
        position=spaces.Box(0, 1, (2,)),
    )
    action_space = spaces.Box(-0.05, 0.05, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(0.3, 0.7, 2).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        self.position = np.clip(self.position + action, 0, 1)
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        rows, columns = np.mgrid[:SIZE, :SIZE] / SIZE
        gripper = np.hypot(columns - self.position[0], rows - self.position[1]) < 0.08
        camera = np.where(gripper[..., None], np.uint8([220, 60, 40]), np.uint8(200))
        return {"camera": camera, "depth": np.where(gripper, np.uint16(600), np.uint16(900)), "position": self.position}


class Operator:
    """Holds the joystick towards the target, or by mistake away from it."""

    def __init__(self, target, fumbles):
        self.target, self.direction = np.float32(target), -1 if fumbles else 1

    def joystick(self, observation):
        return np.clip(self.direction * (self.target - observation["position"]), -0.05, 0.05)

    def is_satisfied(self, observation):
        return np.linalg.norm(self.target - observation["position"]) < 0.01


def main(url):
    with rollmill.Recorder(Arm(), url, name="reach", images="jpeg", fps=30, timestamps=True, paused=True) as robot:
        for take, side in enumerate(["left", "right", "left", "right"]):
            operator = Operator(TARGETS[side], fumbles=take == 2)
            observation, _ = robot.reset(seed=take)
            robot.start(f"move to the {side}")
            for _ in range(20):
                observation, *_ = robot.step(operator.joystick(observation))
            robot.stop()
            if operator.is_satisfied(observation):
                robot.mark_success()
            else:
                robot.discard()

    for episode in rollmill.open(url):
        print(f"{episode.instruction}: {episode.num_steps} steps, success {episode.success}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "demos")
