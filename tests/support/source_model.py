"""Rules for the model-based test: a source that shrinks, changes and returns, converted into a curated corpus."""

import os
from pathlib import Path

import h5py
import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import rule

import rollmill
from rollmill.errors import StorageError

QUIET = {"workers": 0, "progress": False}
NUMBERS = st.integers(0, 5)
# Each thing that happens, happens to several files.
EVENTS = st.lists(
    st.tuples(st.sampled_from(["leave", "change", "return", "touch"]), st.sets(NUMBERS, min_size=1, max_size=3)),
    min_size=1,
    max_size=2,
)


class Mirror:
    """A folder with a file for each episode, its corpus, and what that corpus must hold."""

    def __init__(self, folder):
        self.source, self.url, self.time = Path(folder) / "task", f"{folder}/mirror", 1e9
        self.source.mkdir()
        self.values, self.listed = {number: 100 * number for number in range(7)}, set()
        self.stored, self.deleted, self.labels, self.pairs, self.cast = {}, set(), {}, [], None
        for number in (0, 1, 2, 3, 6):  # The last never leaves, so that the folder stays a dataset.
            self.happen("return", number)
        self.expect(prune=False)
        rollmill.convert(self.source, self.url, **QUIET)

    def happen(self, event, number):
        path = self.source / f"episode_{number}.hdf5"
        if event == "leave":
            path.unlink(missing_ok=True)
            self.listed.discard(number)
            return
        self.values[number] += event == "change"
        if event == "return" or number in self.listed:
            with h5py.File(path, "w") as file:
                file["action"] = file["observations/qpos"] = np.full((2, 2), float(self.values[number]))
            self.listed.add(number)
            self.time -= 1  # Later files seem older.
            os.utime(path, (self.time, self.time))

    def expect(self, prune):
        away = self.stored.keys() - self.listed
        curated = {*self.labels, *(number for pair in self.pairs for number in pair)}
        if prune or (len(away) == 1 and not away & curated):
            self.forget(away)
        self.stored |= {number: self.values[number] for number in self.listed - self.deleted}

    def forget(self, numbers):
        self.stored = {number: value for number, value in self.stored.items() if number not in numbers}
        self.labels = {number: label for number, label in self.labels.items() if number not in numbers}
        self.pairs = [pair for pair in self.pairs if not numbers & set(pair)]

    def found(self):
        return {int(episode.key.removeprefix("episode_")): episode for episode in rollmill.open(self.url)}

    def check(self):
        found, pairs = self.found(), rollmill.open(self.url).pairs.table.to_pylist()
        assert {number: episode["action"][0, 0] for number, episode in found.items()} == self.stored
        assert {episode["action"].dtype.name for episode in found.values()} <= {self.cast or "float64"}
        assert {number: episode.instruction for number, episode in found.items() if episode.instruction} == self.labels
        assert [(int(pair["episode"][-1]), int(pair["episode_2"][-1])) for pair in pairs] == self.pairs


def source_rules(faults, faulty):
    """A mixin for a state machine with a temporary `folder`. `faulty` injects what the strategy `faults` draws."""

    class SourceRules:
        _mirror = None

        @property
        def mirror(self):
            self._mirror = self._mirror or Mirror(self.folder.name)
            return self._mirror

        @rule(events=EVENTS, how=st.sampled_from(["sync", "prune", "overwrite", "recast"]), fault=faults)
        def convert(self, events, how, fault):
            mirror = self.mirror
            for event, numbers in events:
                for number in sorted(numbers):
                    mirror.happen(event, number)
            if how == "recast":
                mirror.cast = {None: "float32", "float32": None}[mirror.cast]
            options = {"prune": how in ("prune", "recast"), "overwrite": how in ("overwrite", "recast")}
            before = set(mirror.stored)
            mirror.expect(options["prune"])
            try:
                with faulty(*fault or ("create", -1, None)):
                    rollmill.convert(mirror.source, mirror.url, cast=mirror.cast, **options, **QUIET)
            except StorageError:
                assert before & mirror.stored.keys() <= mirror.found().keys()
                rollmill.convert(mirror.source, mirror.url, cast=mirror.cast, **options, **QUIET)
            mirror.check()

        @rule(how=st.sampled_from(["delete", "relabel", "vote"]), picks=st.tuples(NUMBERS, NUMBERS), tidy=st.booleans())
        def curate(self, how, picks, tidy):
            mirror = self.mirror
            numbers = sorted(mirror.stored.keys() - {6})
            if not numbers:
                return
            first, second = (numbers[pick % len(numbers)] for pick in picks)
            with rollmill.edit(mirror.url) as edit:
                if how == "delete":
                    edit.delete(f"task/episode_{first}")
                    mirror.deleted.add(first)
                    mirror.forget({first})
                elif how == "relabel":
                    mirror.labels[first] = f"label {second}"
                    edit.relabel(f"task/episode_{first}", instruction=mirror.labels[first])
                else:
                    edit.add_pair(f"task/episode_{first}", f"task/episode_{second}", votes=(1, 0))
                    mirror.pairs.append((first, second))
            if tidy:
                rollmill.optimize(mirror.url, **QUIET)
            mirror.check()

    return SourceRules
