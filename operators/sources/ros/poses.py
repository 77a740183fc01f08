"""The pose of one frame in another, through the tree of `/tf` and `/tf_static`."""

from __future__ import annotations

from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from ...errors import EpisodeError
from ...model.columns import Array
from ..mapping.files import suggestion
from .fields import members, time_of


class FrameTree:
    """Each link holds its latest transform, as a column does."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}
        self._times: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._poses: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._static: dict[str, list[float]] = {}
        self._moved: set[str] = set()

    def add(self, message: Any, logged: int, *, is_static: bool, by_log_time: bool) -> None:
        for link in members(message).get("transforms", [message]):
            fields = members(link)
            if "child_frame_id" not in fields:
                raise EpisodeError("`frames` needs a topic of transforms, such as /tf. Check `from`.")
            child = fields["child_frame_id"].lstrip("/")
            parent = (fields.get("parent_frame_id") or members(fields["header"])["frame_id"]).lstrip("/")
            if self._parents.setdefault(child, parent) != parent:
                self._moved.add(child)
            transform = members(fields.get("transform", link))
            pose = [members(transform["translation"])[axis] for axis in "xyz"]
            pose += [members(transform["rotation"])[axis] for axis in "xyzw"]
            if is_static:
                self._static[child] = pose
                continue
            time = logged
            if not by_log_time:
                time = time_of(link, logged)
            self._times[child].append(time)
            self._poses[child].extend(pose)

    def has(self, frame: str) -> bool:
        return frame.lstrip("/") in {*self._parents, *self._parents.values()}

    def poses(self, base: str, frame: str) -> tuple[Array, Array]:
        """Times, and the pose of `frame` in `base` at each: x, y, z, then the quaternion's x, y, z, w."""
        up, down = self._to_root(base.lstrip("/")), self._to_root(frame.lstrip("/"))
        if up[-1] != down[-1]:
            raise EpisodeError(f"No transforms join {base!r}, below {up[-1]!r}, and {frame!r}, below {down[-1]!r}.")
        up, down = [link for link in up if link not in down], [link for link in down if link not in up]
        for link in self._moved.intersection(up + down):
            raise EpisodeError(f"The frame {link!r} changes its parent. Choose frames that are joined without it.")
        moving = [np.array(self._times[link]) for link in up + down if link in self._times]
        if not moving:
            raise EpisodeError(f"Nothing moves between {base!r} and {frame!r}, so that pose is no column.")
        times = np.unique(np.concatenate(moving))
        times = times[(times >= max(map(min, moving))) & (times <= min(map(max, moving)))]
        (place, turn), (target, target_turn) = self._chain(up, times), self._chain(down, times)
        back = turn * [-1, -1, -1, 1]
        return times, np.hstack([_rotated(back, target - place), _product(back, target_turn)])

    def _to_root(self, frame: str) -> list[str]:
        known = sorted({*self._parents, *self._parents.values()})
        if frame not in known:
            raise EpisodeError(f"The transforms have no frame {frame!r}. {suggestion(frame, known)}")
        path = [frame]
        while path[-1] in self._parents:
            if self._parents[path[-1]] in path:
                raise EpisodeError(f"The transforms above {frame!r} form a loop. Check who publishes them.")
            path.append(self._parents[path[-1]])
        return path

    def _chain(self, links: list[str], times: Array) -> tuple[Array, Array]:
        place, turn = np.zeros((len(times), 3)), np.tile([0.0, 0, 0, 1], (len(times), 1))
        for link in reversed(links):
            if link in self._times:
                order = np.argsort(self._times[link], kind="stable")
                latest = np.searchsorted(np.array(self._times[link])[order], times, "right") - 1
                pose = np.reshape(self._poses[link], (-1, 7))[order[latest]]
            else:
                pose = np.array([self._static[link]])
            place, turn = place + _rotated(turn, pose[:, :3]), _product(turn, pose[:, 3:])
        return place, turn


def _rotated(turn: Array, vector: Array) -> Array:
    twice = 2 * np.cross(turn[:, :3], vector)
    return np.asarray(vector + turn[:, 3:] * twice + np.cross(turn[:, :3], twice))


def _product(a: Array, b: Array) -> Array:
    vector = a[:, 3:] * b[:, :3] + b[:, 3:] * a[:, :3] + np.cross(a[:, :3], b[:, :3])
    return np.hstack([vector, a[:, 3:] * b[:, 3:] - (a[:, :3] * b[:, :3]).sum(axis=1, keepdims=True)])
