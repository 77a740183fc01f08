"""The promises that every export format keeps. Subclass `ExportContract`, and name the format and a destination."""

import contextlib
import functools
import gc
import itertools
import os
import resource
import signal
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import rollmill
from rollmill.errors import ConflictError, StorageError, UsageError
from rollmill.operators.exports.contents import Contents
from rollmill.operators.exports.registry import EXPORTS
from rollmill.operators.storage import Location, local
from rollmill.pipelines.runtime import Interrupted
from support.episodes import make_episode

_QUIET = {"workers": 0, "progress": False}
OLD, NEW = "seed < 2", "seed >= 2"
_SEEDS = {OLD: range(2), NEW: range(2, 6), None: range(6)}
ODD_VALUES = {
    "long float": np.ones(3, np.longdouble),
    "half float": np.ones((3, 2), np.float16),
    "complex": np.ones((3, 2), np.complex64),
    "huge": np.full(3, 2**64 - 1, np.uint64),
    "not finite": np.array([np.nan, np.inf, -np.inf]),
    "dates": np.arange(3).astype("datetime64[s]"),
    "durations": np.arange(3).astype("timedelta64[ms]"),
    "nul": ["a", "b\0c", "d"],
    "text grid": np.full((3, 2, 2), "é"),
    "bytes": [b"a", b"\0\xff", b""],
    "gaps": [None, 1.5, None],
    "text gaps": [None, "a", None],
    "ragged": [[1], [], [1, 2]],
    "no width": np.zeros((3, 0)),
    "no depth": np.zeros((3, 2, 0), np.uint8),
    "many axes": np.zeros((3,) + (1,) * 31),
    "bool picture": np.ones((3, 32, 32), bool),
    "grey picture": np.ones((3, 32, 32, 1), np.uint8),
}
ODD_NAMES = [".", "..", ".zarray", "a\0b", "a b", "a.b", "a_b", "é" * 200, "index", "task", "0", "{x}", "_index_0"]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def dying_at(step):
    """Once dead, the job changes nothing more, so no clean-up can help it."""
    changes, lock, dead = itertools.count(), threading.Lock(), []

    def mortal(change):
        def call(*arguments, **options):
            with lock:
                if dead or next(changes) == step:
                    dead.append(True)
                    raise Killed
            return change(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for owner, names in ((os, "rename replace unlink rmdir"), (local, "exchange")):
            for name in names.split():
                patch.setattr(owner, name, mortal(getattr(owner, name)))
        yield dead


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.dont_write_bytecode", True)  # An import would leave a .pyc file that is cut short.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def without_side_errors():
    """Nothing warns, or fails in a thread or a finaliser. The garbage of earlier tests is kept out of it."""
    errors = []
    gc.freeze()
    try:
        with warnings.catch_warnings(action="error"), pytest.MonkeyPatch.context() as patch:
            for hook in ("sys.unraisablehook", "threading.excepthook"):
                patch.setattr(hook, lambda failure: errors.append(failure.exc_value))
            yield
            gc.collect()
    finally:
        gc.unfreeze()
    assert errors == []


def files_of(place):
    """What a reader sees of an export."""
    if not place.info().is_folder:
        return {"": place.read()}
    names = [file.name for file in place.files() if not file.name.startswith(".rollmill")]
    return {name: (place / name).read() for name in names if not local.is_half_written(name)}


def litter(place):
    names = [file.name for file in place.parent.files()]
    if place.is_local:
        names = [str(path.relative_to(place.parent.path)) for path in Path(place.parent.path).rglob("*")]
    return [name for name in names if ".rollmill" in name or name.endswith(".tmp")]


def write_pairs(url, episodes, **options):
    with rollmill.Writer(url, name="demo", metadata={"fps": 10}, **options) as writer:
        for number, columns in enumerate(episodes):
            writer.add(columns, key=number, seed=number)
    with rollmill.edit(url) as edit:
        for number in range(0, len(episodes), 2):
            edit.add_pair(f"demo/{number}", f"demo/{number + 1}", votes=(1, 0))
    return rollmill.open(url)


@functools.cache
def corpora_with_odd_roles(folder):
    """Each has one kind of odd values in columns that formats treat specially."""
    corpora = []
    roles = (["observation"], ["action"], ["reward", "info/task", "info/timestamp"])
    for number, (names, values) in enumerate(itertools.product(roles, ODD_VALUES.values())):
        columns = {"observation": np.zeros((4, 2)), "action": np.ones((3, 1))} | dict.fromkeys(names, values)
        with contextlib.suppress(rollmill.errors.EpisodeError):
            corpora.append(write_pairs(folder / str(number), [columns, columns]))
    return corpora


class ExportContract:
    format: str
    name: str  # Of the destination.
    kill_stride = 3  # A kill is tried at every so many changes of files.

    def read_actions(self, place, scratch):
        """Each exported episode's actions. `scratch` is a path that is free."""
        rollmill.convert(place.url, scratch, **_QUIET)
        return [episode["action"] for episode in rollmill.open(scratch)]

    @pytest.fixture(scope="class")
    @classmethod
    def corpus(cls, tmp_path_factory):
        episodes = [make_episode(number, 4, picture=32) for number in range(6)]
        return write_pairs(tmp_path_factory.mktemp("contract") / "corpus", episodes, images="video")

    @pytest.fixture
    def place(self, tmp_path):
        return Location.parse(tmp_path / "my exports [1]" / self.name)

    @pytest.fixture
    def check(self, corpus, tmp_path):
        def check(place, where):
            found = self.read_actions(place, Path(tempfile.mkdtemp(dir=tmp_path)) / "corpus")
            np.testing.assert_array_equal(found, [each["action"] for each in corpus if each.seed in _SEEDS[where]])

        return check

    def export(self, corpus, place, where=None, **options):
        return rollmill.export(corpus.url, place.url, format=self.format, where=where, **_QUIET | options)

    @contextlib.contextmanager
    def interrupted_after_each_piece(self):
        """Gives the pieces that were written."""
        kind, pieces = EXPORTS.load(self.format), []
        write = kind.write

        def write_and_interrupt(target, piece):
            pieces.append(piece)
            written = write(target, piece)
            signal.raise_signal(signal.SIGINT)
            return written

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kind, "write", write_and_interrupt)
            patch.setattr(Contents, "cut", lambda contents, *_: [range(n, n + 1) for n in range(len(contents))])
            yield pieces

    def attempt(self, *arguments, **options):
        try:
            return self.export(*arguments, **options)
        except Interrupted as stop:
            return stop.report

    @pytest.mark.slow
    def test_it_is_written_only_for_real_and_replaced_only_on_request(self, corpus, place, check):
        assert not self.export(corpus, place, NEW, dry_run=True)["replaces"]
        assert not place.parent.exists()
        self.export(corpus, place, NEW)
        check(place, NEW)
        with pytest.raises(ConflictError, match="--overwrite"):
            self.export(corpus, place, OLD)

        assert self.export(corpus, place, OLD, overwrite=True)["replaces"]

        check(place, OLD)
        assert litter(place) == []

    @pytest.mark.slow
    def test_an_update_gives_what_a_new_export_would_and_then_writes_nothing(self, corpus, place, check):
        assert not self.export(corpus, place, OLD, update=True)["up_to_date"]
        assert not self.export(corpus, place, update=True)["up_to_date"]
        check(place, None)
        before = list(place.parent.files())

        report = self.export(corpus, place, update=True)

        assert (report["up_to_date"], report["finished"], report["status"]) == (True, True, "done")
        assert (list(place.parent.files()), litter(place)) == (before, [])
        self.export(corpus, place, NEW, overwrite=True)
        self.export(corpus, place, update=True)
        check(place, None)

    @pytest.mark.slow
    @pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
    def test_an_overwrite_that_keeps_stopping_spares_the_old_and_gets_done(self, corpus, place, check, store, request):
        if store == "s3":
            place = Location.parse(request.getfixturevalue("bucket")) / self.name
        self.export(corpus, place, OLD)
        old = files_of(place)
        assert not self.export(corpus, place, NEW, overwrite=True, time_limit=0)["finished"]
        assert (files_of(place), litter(place)) == (old, [])

        with self.interrupted_after_each_piece() as pieces:
            report = self.attempt(corpus, place, NEW, overwrite=True)
            check(place, OLD)
            while report["resumable"]:
                assert files_of(place) == old
                report = self.attempt(corpus, place, NEW, overwrite=True)
        if store == "s3" and not EXPORTS.load(self.format).parallel:
            report = self.export(corpus, place, NEW, overwrite=True)

        assert report["finished"]
        assert len(pieces) == len(set(pieces))
        check(place, NEW)
        assert litter(place) == []

    @pytest.mark.slow
    @pytest.mark.parametrize("change", ["selection", "files"])
    def test_a_stopped_export_starts_afresh_after_a_change(self, corpus, place, check, change):
        with self.interrupted_after_each_piece():
            assert self.attempt(corpus, place, NEW)["resumable"]
        where = OLD
        if change == "files":
            where = NEW
            written = [file for file in place.parent.files() if not file.name.endswith("progress.json")]
            (place.parent / max(written, key=lambda file: file.size).name).remove()

        self.export(corpus, place, where)

        check(place, where)

    @pytest.mark.slow
    @pytest.mark.parametrize("can_exchange", [True, False])
    def test_a_kill_at_any_step_of_an_overwrite_leaves_a_whole_export(self, corpus, place, monkeypatch, can_exchange):
        kind = EXPORTS.load(self.format)
        if not can_exchange:
            monkeypatch.setattr(local, "exchange", lambda *_: False)
        self.export(corpus, place, "seed >= 4")
        new = files_of(place)
        self.export(corpus, place, OLD, overwrite=True)
        old, seen = files_of(place), []
        for step in itertools.count(0, self.kill_stride):
            with dying_at(step) as dead:
                self.export(corpus, place, "seed >= 4", overwrite=True)
            if not (can_exchange or kind.is_one_file(place) or (place / kind.last_file).exists()):
                (draft,) = Path(place.path).glob(".rollmill-work/new-*")
                assert files_of(Location.parse(draft)) == new
                with pytest.raises(ConflictError, match="--overwrite"):
                    self.export(corpus, place, OLD)
                self.export(corpus, place, "seed >= 4", overwrite=True, time_limit=0)
            seen.append([old, new].index(files_of(place)))
            self.export(corpus, place, OLD, overwrite=True)
            assert (files_of(place), litter(place)) == (old, [])
            if not dead:
                break
        assert seen == sorted(seen)
        assert set(seen) == {0, 1}

    @pytest.mark.slow
    def test_a_full_disk_gives_one_error_and_spares_the_old(self, corpus, place):
        self.export(corpus, place, NEW)
        largest = max(map(len, files_of(place).values()))
        self.export(corpus, place, OLD, overwrite=True)
        old = files_of(place)

        with without_side_errors():
            for room in np.linspace(0, largest - 1, 6, dtype=int).tolist():
                with pytest.raises(StorageError, match="no space left"), files_of_at_most(room):
                    self.export(corpus, place, NEW, overwrite=True)
                assert (files_of(place), litter(place)) == (old, [])

    @pytest.mark.slow
    @pytest.mark.parametrize("top", ["observation", "action", "info"])
    def test_columns_of_any_type_and_name_are_exported_or_noted(self, url, place, top):
        columns = {"observation/state": np.zeros((4, 2)), "action/arm": np.ones((3, 1))}
        columns |= {f"{top}/{name}": values for name, values in ODD_VALUES.items()}
        columns |= {f"{top}/{name}": np.ones(3) for name in ODD_NAMES}

        report = self.export(write_pairs(url, [columns, columns]), place)

        assert report["finished"]
        assert {f"{top}/{name}" for name in ("complex", "bytes", "ragged")} <= set(report["left_out"])

    @pytest.mark.slow
    def test_a_column_with_a_role_is_exported_or_refused_whatever_it_holds(self, tmp_path_factory, place):
        finished = []
        for corpus in corpora_with_odd_roles(tmp_path_factory.getbasetemp() / "odd roles"):
            with contextlib.suppress(UsageError):
                finished.append(self.export(corpus, place, overwrite=True)["finished"])
        assert set(finished) == {True}
