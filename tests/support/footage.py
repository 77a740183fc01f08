"""Episodes whose pictures say which step they show."""

import numpy as np

import rollmill


def red_at(step):
    return 20 + 4 * step


def filmed_episode(number, steps=40):
    time = np.arange(steps + 1)
    front = np.zeros((steps + 1, 24, 32, 3), np.uint8)
    front[..., 0], front[..., 2] = red_at(time)[:, None, None], 90
    depth = np.broadcast_to(np.linspace(0.5, 2, 32, dtype=np.float32), (steps + 1, 24, 32)).copy()
    depth[:, 0] = 0
    return {
        "observation/front": front,
        "observation/wrist": np.moveaxis(front, -1, 1)[:steps] / np.float32(255),  # Channels first, and a row short.
        "observation/depth": depth + (depth > 0) * time[:, None, None].astype(np.float32) / 1000,
        "observation/state": np.stack([time + 100.0 * number, -time], 1),
        "action": np.arange(steps) % 3,
        "reward": np.full(steps, float(number)),
        "info/success": np.full(steps, number % 2 == 1),
    }


def write_filmed(url, count=3, **options):
    with rollmill.Writer(url, name="lab", metadata={"fps": 20}, **options) as writer:
        for number in range(count):
            writer.add(filmed_episode(number), key=f"e{number}", instruction="stack", metadata={"room": number})
    return url
