"""A corpus with something of everything that exports have to deal with."""

import numpy as np

import rollmill
from support.episodes import make_episode

STEPS = (4, 7, 1, 5)
TASKS = ("lift", "öffne die Tür", "lift", "wave")


def write_varied(url, images=None):
    with rollmill.Writer(url, name="demo", images=images, metadata={"fps": 10}) as writer:
        for number, (steps, task) in enumerate(zip(STEPS, TASKS, strict=True)):
            columns = make_episode(number, steps, picture=32)
            columns["info"] = {"contact": np.arange(steps) % 2 == 0, "pose": np.full((steps + 1, 2, 3), number, "f4")}
            splits = ["train" if number < 3 else "valid"]
            writer.add(
                columns, key=number, seed=2**64 - 1 - number, instruction=task, splits=splits, metadata={"n": number}
            )
    with rollmill.edit(url) as edit:
        edit.add_pair("demo/0", "demo/1", votes=(1, 0))
        edit.add_pair("demo/3", "demo/2", votes=(0.25, 0.75))
    return rollmill.open(url)
