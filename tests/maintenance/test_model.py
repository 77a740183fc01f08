"""Random histories against a simple model, with a store that fails, recorders that die and clocks that are wrong."""

import contextlib
import os
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import gymnasium as gym
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support.clocks import DAY, machine_clock, writer_clock
from support.source_model import source_rules

import rollmill
from rollmill.errors import ExpiredError, RecordingWarning, StorageError
from rollmill.operators.corpus.writing.joining import Keys
from rollmill.operators.corpus.writing.upload import ShardUpload
from rollmill.operators.recording.spool import Spool
from rollmill.operators.storage import Location

QUIET = {"workers": 0, "progress": False}
# Which of an operation's requests goes wrong, and how.
FAULTS = st.none() | st.tuples(
    st.sampled_from(["write", "create", "remove"]),
    st.integers(0, 2),
    st.sampled_from(["refused", "cut off", "retried"]),
)
PICKS = st.integers(0, 50)
LENGTHS = st.lists(st.integers(1, 4), min_size=1, max_size=3)
WRONG_BY_DAYS = st.sampled_from([-20_000, -30, 0.5, 3650])
# A recorder that gets no further than this leaves what a killed one would.
DEATHS = {
    "never": contextlib.nullcontext,
    "before its upload": lambda: mock.patch.object(ShardUpload, "run", side_effect=StorageError("Injected.")),
    "before its commit": lambda: mock.patch.object(Location, "create", side_effect=StorageError("Injected.")),
    "after its commit": lambda: mock.patch.object(Spool, "remove"),
}


@dataclass(frozen=True)
class Episode:
    dataset: str
    key: str
    rewards: tuple
    added: tuple | None = None  # The column that `annotate` gave it.
    done: str | None = None  # The version of that.


@dataclass(frozen=True)
class State:
    episodes: tuple = ()  # By arrival.
    datasets: tuple = ()
    capacity: int | None = None
    recorded: tuple = ()  # Every episode that a spool has brought, even if it has gone since.

    def in_order(self):
        return sorted(self.episodes, key=lambda episode: self.datasets.index(episode.dataset))

    def with_episodes(self, episodes):
        episodes = list(episodes)
        while self.capacity and sum(len(episode.rewards) for episode in episodes) > self.capacity:
            episodes.pop(0)
        return replace(self, episodes=tuple(episodes))

    def with_added(self, new):
        datasets = tuple(dict.fromkeys([*self.datasets, *(episode.dataset for episode in new)]))
        return replace(self, datasets=datasets).with_episodes([*self.episodes, *new])


class Rewards(gym.Env):
    """Pays its action as the reward."""

    observation_space = action_space = gym.spaces.Discrete(10**6)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), False, False, {}


def faulty(method, number, how):
    real, calls = getattr(Location, method), iter(range(10**6))

    def request(*arguments):
        if next(calls) != number:
            return real(*arguments)
        if how != "refused":
            real(*arguments)
        if how == "retried":
            return real(*arguments)
        raise StorageError("Injected.")

    return mock.patch.object(Location, method, request)


def refused(function, *arguments, **options):
    with pytest.raises(ExpiredError):
        function(*arguments, **options)


class Corpus(source_rules(FAULTS, faulty), RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.url = f"{self.folder.name}/corpus"
        rollmill.Writer(self.url).close()
        self.states, self.tags, self.must_keep, self.keys = [State()], {}, {0}, 0
        self.spools = []  # The episodes in each that a dead recorder left.

    def teardown(self):
        try:
            self.record("a", [], "never")
            for version in self.must_keep:
                self.check(version)
                assert rollmill.verify(f"{self.url}@{version}", **QUIET)["ok"]
        finally:
            self.folder.cleanup()

    @property
    def state(self):
        return self.states[-1]

    def attempt(self, operation, fault, state=None):
        """Run an operation. Each commit that landed gives `state`, and without a failure it must have."""
        state, known = state or self.state, len(self.states)
        try:
            with faulty(*fault or ("create", -1, None)):
                operation()
            failed = False
        except StorageError as error:
            if not (failed := "Injected" in str(error)):
                raise
        self.states += [state] * (rollmill.open(self.url).version + 1 - known)
        self.must_keep.update(range(known, len(self.states)))
        assert failed or self.state.in_order() == state.in_order()
        return len(self.states) > known

    def edit(self, change, fault, state):
        def operation():
            with rollmill.edit(self.url) as edit:
                change(edit)

        self.attempt(operation, fault, state)

    @initialize()
    def start(self):
        self.append("a", [2, 3], None)
        self.append("a", [1], None)
        self.annotate("1", 1, None)
        self.take_steps(1, "split", None)

    def new_episodes(self, dataset, lengths):
        new = [Episode(dataset, f"k{n}", (float(n),) * steps) for n, steps in enumerate(lengths, self.keys)]
        self.keys += len(new)
        return new

    @rule(dataset=st.sampled_from("ab"), lengths=LENGTHS, fault=FAULTS)
    def append(self, dataset, lengths, fault):
        new = self.new_episodes(dataset, lengths)

        def operation():
            with rollmill.Writer(self.url, name=dataset) as writer:
                for episode in new:
                    writer.add({"reward": list(episode.rewards)}, key=episode.key)

        self.attempt(operation, fault, self.state.with_added(new))

    @rule(dataset=st.sampled_from("ab"), lengths=LENGTHS, days=WRONG_BY_DAYS, disk_too=st.booleans())
    def append_by_a_wrong_clock(self, dataset, lengths, days, disk_too):
        """The episodes still leave in their turn, and the next are dated right."""
        clock = writer_clock(days)
        if disk_too:
            clock = machine_clock(self.url, days)
        with clock:
            self.append(dataset, lengths, None)
        self.append("a", [1], None)
        dates = [date.timestamp() for date in rollmill.open(self.url).episodes["added_at"].to_pylist()]
        assert dates == pytest.approx([time.time()] * len(dates), abs=3600)

    @rule(pick=PICKS, days=WRONG_BY_DAYS)
    def gc_with_a_misdated_snapshot(self, pick, days):
        """Every version is within its grace."""
        path = f"{self.url}/manifest/{len(self.states) - 1 - pick % len(self.states):010d}.json"
        date = os.stat(path).st_mtime
        os.utime(path, (time.time() + days * DAY,) * 2)
        self.attempt(lambda: rollmill.gc(self.url), None)
        os.utime(path, (date, date))
        for version in self.must_keep:
            self.check(version)

    @rule(dataset=st.sampled_from("ab"), lengths=LENGTHS, death=st.sampled_from(list(DEATHS)))
    def record(self, dataset, lengths, death):
        """A recorder commits each spool that is left, and then its own."""
        new = self.new_episodes(dataset, lengths)
        if new:
            self.spools.append(new)
        with DEATHS[death](), warnings.catch_warnings(action="ignore", category=RecordingWarning):
            env = rollmill.Recorder(Rewards(), self.url, dataset, spool=f"{self.folder.name}/spool", commit_interval=99)
            with mock.patch.object(Keys, "next", side_effect=[episode.key for episode in new]):
                for episode in new:
                    env.reset()
                    for reward in episode.rewards:
                        env.step(int(reward))
            if death.startswith("before"):
                with pytest.raises(StorageError, match="Injected"):
                    env.close()
                return
            env.close()
        for episodes in self.spools:
            if episodes[0] not in self.state.recorded:
                self.must_keep.add(len(self.states))
                self.states.append(replace(self.state.with_added(episodes), recorded=(*self.state.recorded, *episodes)))
        assert rollmill.open(self.url).version == len(self.states) - 1
        if death == "never":
            self.spools = []

    @rule(pick=PICKS, fault=FAULTS)
    def delete(self, pick, fault):
        if episodes := self.state.episodes:
            gone = episodes[pick % len(episodes)]
            state = self.state.with_episodes(episode for episode in episodes if episode != gone)
            self.edit(lambda edit: edit.delete(f"{gone.dataset}/{gone.key}"), fault, state)

    @rule(pick=PICKS, fault=FAULTS)
    def set_step(self, pick, fault):
        if steps := [(episode, row) for episode in self.state.in_order() for row in range(len(episode.rewards))]:
            old, row = steps[pick % len(steps)]
            new = replace(old, rewards=(*old.rewards[:row], -1.0 - pick, *old.rewards[row + 1 :]))
            state = self.state.with_episodes(new if episode == old else episode for episode in self.state.episodes)
            self.edit(lambda edit: edit.set_steps(pick % len(steps), {"reward": -1 - pick}), fault, state)

    @rule(version=st.sampled_from("12"), pick=PICKS, fault=FAULTS)
    def annotate(self, version, pick, fault):
        """Two episodes at most, which make one piece and so one commit."""
        chosen = self.state.episodes[pick % max(1, len(self.state.episodes)) :][:2]
        ids = ", ".join(f"'{episode.dataset}/{episode.key}'" for episode in chosen)
        factor = 10 * int(version)

        def after(episode):
            if episode not in chosen or episode.done == version:
                return episode
            return replace(episode, added=tuple(factor * reward for reward in episode.rewards), done=version)

        def operation():
            options = {"name": "added", "version": version, "where": f"id IN ({ids or 'NULL'})"}
            rollmill.annotate(self.url, lambda episode: {"added": factor * episode["reward"]}, **options, **QUIET)

        self.attempt(operation, fault, self.state.with_episodes(map(after, self.state.episodes)))

    @rule(dataset=st.sampled_from("ab"), fault=FAULTS)
    def drop_added(self, dataset, fault):
        ours = [episode for episode in self.state.episodes if episode.dataset == dataset and episode.added]
        if ours:
            episodes = [replace(e, added=None, done=None) if e in ours else e for e in self.state.episodes]
            self.edit(lambda edit: edit.drop_columns(dataset, "added"), fault, self.state.with_episodes(episodes))

    @rule(pick=PICKS, how=st.sampled_from(["trim", "keep_steps", "split"]), fault=FAULTS)
    def take_steps(self, pick, how, fault):
        if episodes := [episode for episode in self.state.episodes if len(episode.rewards) > 1]:
            old = episodes[pick % len(episodes)]
            steps = len(old.rewards)
            at = 1 + pick % (steps - 1)
            arguments, kept = {
                "trim": ((at, steps), {"": slice(at, steps)}),
                "keep_steps": (([step % 2 == 0 for step in range(steps)],), {"": slice(0, steps, 2)}),
                "split": (([(0, at), (at, steps)],), {f"[0:{at}]": slice(at), f"[{at}:{steps}]": slice(at, steps)}),
            }[how]
            pieces = [
                replace(old, key=old.key + suffix, rewards=old.rewards[rows], added=old.added and old.added[rows])
                for suffix, rows in kept.items()
            ]
            place = self.state.episodes.index(old)
            state = self.state.with_episodes([*self.state.episodes[:place], *pieces, *self.state.episodes[place + 1 :]])
            self.edit(lambda edit: getattr(edit, how)(f"{old.dataset}/{old.key}", *arguments), fault, state)

    @rule(steps=st.none() | st.integers(4, 16), fault=FAULTS)
    def set_capacity(self, steps, fault):
        state = replace(self.state, capacity=steps).with_episodes(self.state.episodes)
        self.edit(lambda edit: edit.set_capacity(steps=steps), fault, state)

    @rule(chunk=st.integers(1, 2), fault=FAULTS)
    def optimize(self, chunk, fault):
        self.attempt(lambda: rollmill.optimize(self.url, chunks={"reward": chunk}, **QUIET), fault)

    def has_expired(self, version):
        expired = rollmill.log(self.url, limit=None)["commits"][-1 - version]["expired"]
        assert not (expired and version in self.must_keep)
        return expired

    @rule(name=st.sampled_from(["x", "y"]), pick=PICKS, fault=FAULTS)
    def tag_or_untag(self, name, pick, fault):
        version = pick % len(self.states)
        if name in self.tags:
            if self.attempt(lambda: rollmill.tag(self.url, name, delete=True), fault):
                del self.tags[name]
        elif self.has_expired(version):
            refused(rollmill.tag, self.url, name, version=version)
        elif self.attempt(lambda: rollmill.tag(self.url, name, version=version), fault):
            self.tags[name] = version
            self.must_keep.add(version)

    @rule(pick=PICKS, fault=FAULTS)
    def rollback(self, pick, fault):
        version = pick % len(self.states)
        if self.has_expired(version):
            refused(rollmill.rollback, self.url, version)
        else:
            self.attempt(lambda: rollmill.rollback(self.url, version), fault, self.states[version])

    @rule(fault=FAULTS)
    def gc(self, fault):
        self.attempt(lambda: rollmill.gc(self.url, older_than=0, force=True), fault)
        self.must_keep = {len(self.states) - 1, *self.tags.values()}
        time.sleep(0.01)  # Lets the disk's coarse clock move on.
        for version in range(len(self.states)):
            refused(self.check, version) if self.has_expired(version) else self.check(version)

    def check(self, version):
        found = [
            Episode(e.dataset, e.key, *(tuple(e[name].tolist()) for name in ("reward", "added") if name in e))
            for e in rollmill.open(self.url, version)
        ]
        expected = self.states[int(self.tags.get(version, version))].in_order()
        assert found == [replace(episode, done=None) for episode in expected]

    @invariant()
    def the_newest_and_the_tagged_versions_match_the_model(self):
        for version in (len(self.states) - 1, *self.tags):
            self.check(version)


TestCorpus = pytest.mark.slow(Corpus.TestCase)
TestCorpus.settings = settings(
    max_examples=12,
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


class Sources(source_rules(FAULTS, faulty), RuleBasedStateMachine):
    """The source's rules alone, for longer histories of them than the whole machine draws."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()

    def teardown(self):
        self.folder.cleanup()


TestSources = pytest.mark.slow(Sources.TestCase)
TestSources.settings = settings(TestCorpus.settings, max_examples=8, stateful_step_count=10)
