import h5py
import numpy as np
import simplejpeg

from support.sources import Written, frames, numbers

CAMERAS = ("cam_high", "cam_low", "cam_left_wrist")


def write_aloha_file(path, seed, steps=4, picture=(32, 48), compressed=False, cameras=CAMERAS):
    """One episode as the recorder writes it. Returns its columns."""
    columns = {"action": numbers(seed, steps, 14), "observation/qpos": numbers(seed + 1, steps, 14)}
    columns["info/base_action"] = numbers(seed + 2, steps, 2)
    with h5py.File(path, "w") as file:
        file.attrs.update(sim=False, compress=compressed)
        file.update(action=columns["action"], base_action=columns["info/base_action"])
        file["observations/qpos"] = columns["observation/qpos"]
        lengths = []
        for number, camera in enumerate(cameras):
            stored = columns[f"observation/images/{camera}"] = frames(10 * seed + number, steps, *picture)
            if compressed:  # OpenCV takes the RGB frames for BGR.
                files = [simplejpeg.encode_jpeg(frame, 95, "BGR") for frame in stored]
                lengths.append(list(map(len, files)))
                stored = np.array([np.frombuffer(jpeg.ljust(max(lengths[-1]) + 9, b"\0"), np.uint8) for jpeg in files])
            file.create_dataset(f"observations/images/{camera}", data=stored, chunks=(1, *stored.shape[1:]))
        if compressed:
            file["compress_len"] = np.array(lengths, np.float32)
    return columns


def write_aloha(folder, names=("episode_2", "episode_10", "mirror_episode_2"), **settings):
    (path := folder / "fold_towel").mkdir()
    episodes = [write_aloha_file(path / f"{name}.hdf5", seed, **settings) for seed, name in enumerate(names)]
    (path / "episode_2_qpos.png").write_bytes(b"a plot")
    lossy = tuple(name for name in episodes[0] if "images" in name and settings.get("compressed"))
    return Written(path, episodes, path / f"{names[0]}.hdf5", lossy)
