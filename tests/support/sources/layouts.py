"""Small datasets in the layouts that are built on the mapping."""

import json

import h5py
import imagecodecs
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.sources import Written, frames, numbers
from support.videos import write_video

LENGTHS = (4, 6, 3)


def last(steps, flag=True):
    return (np.arange(steps) == steps - 1) & flag


def write_hdf5(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def stacked(episodes, column):
    return np.concatenate([episode[column] for episode in episodes])


def write_maniskill(folder):
    episodes, arrays = [], {}
    for number, steps in enumerate(LENGTHS):
        own = {"obs/agent/qpos": numbers(number, steps + 1, 3), "actions": numbers(number, steps, 2)}
        own |= {"terminated": last(steps), "truncated": last(steps, False), "env_states/cube": np.ones(steps + 1)}
        arrays |= {f"traj_{5 * number}/{name}": values for name, values in own.items()}
        columns = ("observation/agent/qpos", "action", "terminated", "truncated", "info/env_states/cube")
        episodes.append(dict(zip(columns, own.values(), strict=True)))
    path = write_hdf5(folder / "trajectory.state.h5", arrays)
    described = [{"episode_id": 5 * number, "episode_seed": number + 7} for number in range(3)]
    path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": described}))
    return Written(path, episodes, path, seeds=[7, 8, 9])


def write_ogbench(folder):
    episodes = [
        {"observation": numbers(n, steps, 3), "action": numbers(n, steps, 2), "truncated": last(steps)}
        for n, steps in enumerate(LENGTHS)
    ]
    for name, own in (("maze.npz", episodes[:2]), ("maze-val.npz", episodes[2:])):
        arrays = {"observations": stacked(own, "observation"), "actions": stacked(own, "action")}
        np.savez_compressed(folder / name, **arrays, terminals=stacked(own, "truncated").astype(np.int32))
    return Written(folder, episodes, folder / "maze.npz")


def write_flat_npz(folder):
    episodes, arrays = [], []
    for n, steps in enumerate(LENGTHS):
        seen, action, reward = numbers(n, steps + 1, 3), numbers(n, steps, 2), numbers(n, steps)
        episodes.append({"observation": seen, "action": action, "reward": reward, "terminated": last(steps)})
        arrays.append({"obs": seen[:-1], "next_obs": seen[1:], "acts": action, "rews": reward[:, None]})
    flat = {name: stacked(arrays, name) for name in arrays[0]}
    np.savez(folder / "expert.npz", **flat, dones=stacked(episodes, "terminated") * 1.0, env="Hopper-v5")
    return Written(folder / "expert.npz", episodes, folder / "expert.npz")


def write_exorl(folder):
    episodes = []
    for n, steps in enumerate(LENGTHS):
        action, reward = numbers(n, steps + 1, 2), numbers(n, steps + 1, 1)
        action[0] = 0
        seen, discount = numbers(n, steps + 1, 3), 1.0 - last(steps + 1, n == 1)[:, None]
        np.savez_compressed(
            folder / f"episode_{5 * n}_{steps}.npz", observation=seen, action=action, reward=reward, discount=discount
        )
        own = {"observation": seen, "action": action[1:], "reward": reward[1:, 0], "info/discount": discount}
        episodes.append(own | {"terminated": last(steps, n == 1)})
    return Written(folder, episodes, folder / "episode_0_4.npz")


def write_droid(folder):
    episodes = []
    for n, steps in enumerate(LENGTHS):
        take, serial = folder / f"LAB/success/2023-07-0{n + 1}/Fri_09:42", str(18026681 + n)
        joints, action, pose = (numbers(n + k, steps + 1, 7) for k in range(3))
        arrays = {"observation/robot_state/joints": joints, "action/joints": action}
        write_hdf5(take / "trajectory.h5", arrays | {f"observation/camera_extrinsics/{serial}_left": pose})
        video = frames(n, steps)
        write_video(take / f"recordings/MP4/{serial}.mp4", video, fps=60, crf="12")
        (take / "metadata_a.json").write_text(json.dumps({"wrist_cam_serial": serial, "current_task": f"task {n}"}))
        own = {name: values[:steps] for name, values in arrays.items()}
        episodes.append(own | {"observation/wrist": video, "info/camera_extrinsics/wrist_left": pose[:steps]})
    tasks = [f"task {n}" for n in range(3)]
    return Written(folder, episodes, take / "trajectory.h5", ("observation/wrist",), instructions=tasks)


def write_agibot(folder):
    episodes = []
    for n, steps in enumerate(LENGTHS):
        place = f"327/{648 + n}"
        own = {"state/joint/position": numbers(n, steps, 4), "action/joint/position": numbers(n + 1, steps, 4)}
        own["timestamp"] = np.arange(steps) * 33_333_333
        unused = {"state/robot/position": np.zeros(0), "action/joint/index": np.arange(steps)}
        path = write_hdf5(folder / f"proprio_stats/{place}/proprio_stats.h5", own | unused)
        video, depth = frames(n, steps), frames(n, steps)[..., 0].astype(np.uint16) * 9
        write_video(folder / f"observations/{place}/videos/head_color.mp4", video, crf="12")
        (folder / f"observations/{place}/depth").mkdir()
        for row, frame in enumerate(depth):
            (folder / f"observations/{place}/depth/head_depth_{row:06d}.png").write_bytes(imagecodecs.png_encode(frame))
        columns = ("observation/joint/position", "action/joint/position", "info/timestamp")
        episodes.append(dict(zip(columns, own.values(), strict=True)))
        episodes[-1] |= {"observation/head": video, "observation/head_depth": depth}
    (folder / "task_info").mkdir()
    described = [{"episode_id": 648 + n, "task_name": f"task {n}"} for n in range(3)]
    (folder / "task_info/task_327.json").write_text(json.dumps(described))
    return Written(folder, episodes, path, ("observation/head",), instructions=[f"task {n}" for n in range(3)])


def write_calvin(folder):
    episodes, bounds = [], {"training": [], "validation": []}
    for n, (split, steps) in enumerate(zip(("training", "training", "validation"), LENGTHS, strict=True)):
        own = {"rgb_static": frames(n, steps), "robot_obs": numbers(n, steps, 15), "rel_actions": numbers(n, steps, 7)}
        (folder / split).mkdir(exist_ok=True)
        for row in range(steps):
            np.savez(folder / f"{split}/episode_{100 * n + row:07d}.npz", **{k: v[row] for k, v in own.items()})
        bounds[split].insert(0, (100 * n, 100 * n + steps - 1))
        columns = ("observation/rgb_static", "observation/robot_obs", "action/relative")
        episodes.append(dict(zip(columns, own.values(), strict=True)))
    for split, pairs in bounds.items():
        np.save(folder / split / "ep_start_end_ids.npy", pairs)
    return Written(folder, episodes, folder / "training/episode_0000102.npz")


def packed(state):
    def encode(value):
        array = np.asarray(value)
        shape = {b"nd": True, b"kind": b"", b"shape": array.shape} if array.ndim else {b"nd": False}
        return shape | {b"type": array.dtype.str, b"data": array.tobytes()}

    return msgpack.packb(state, default=encode)


def write_rllib(folder, as_episodes):
    """Each episode has two steps in the first file, and the rest in the second."""
    episodes, files = [], [[], []]
    for n, steps in enumerate(LENGTHS):
        seen, action, reward = (
            numbers(n, *shape, dtype=np.float64) for shape in ((steps + 1, 3), (steps, 2), (steps,))
        )
        episodes.append({"observation": seen, "action": action, "reward": reward})
        episodes[-1] |= {"terminated": last(steps), "truncated": last(steps, False)}
        for rows, (start, stop) in zip(files, ((0, 2), (2, steps)), strict=True):
            back = min(start, 1)
            state = {"id_": f"e{n}", "t_started": start, "is_terminated": stop == steps, "is_truncated": False}
            state["observations"] = {"data": list(seen[start - back : stop + 1]), "lookback": back}
            state["actions"] = {"data": action[start - back : stop], "lookback": back}
            state["rewards"] = {"data": list(reward[start - back : stop]), "lookback": back}
            state["infos"] = {"data": [{}] * (stop + 1 - start + back), "lookback": back}
            if as_episodes:
                rows.append({"item": packed(state)})
                continue
            for t in range(start, stop):
                row = {"eps_id": f"e{n}", "obs": seen[t], "new_obs": seen[t + 1], "actions": action[t]}
                rows.append(row | {"rewards": reward[t], "terminateds": t == steps - 1, "truncateds": False})
    for number, rows in enumerate(files, 1):
        (path := folder / f"run-000001-0000{number}/0_0.parquet").parent.mkdir()
        pq.write_table(pa.Table.from_pylist(rows), path)
    return Written(folder, episodes, path)
