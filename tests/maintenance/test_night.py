"""Maintenance is killed at random on MinIO, while two writers append and a reader loops."""

import contextlib
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import clouds
from support.episodes import ids, make_episode, write_corpus

import rollmill
from rollmill.errors import ExpiredError
from rollmill.operators.storage import Location

GRACE = 8  # Seconds.
KILLS = 6
# It says when its imports are done, so that the kills fall within the work, and when each job is.
MAINTAINER = f"""
import sys, rollmill
url, first = sys.argv[1:]
jobs = [
    lambda: rollmill.gc(url, older_than={GRACE}, force=True),
    lambda: rollmill.optimize(url, shard_size="40kB", workers=0, progress=False),
]
rollmill.open(url), rollmill.gc, rollmill.optimize
print(flush=True)
while True:
    for job in jobs[::1 if first == "gc" else -1]:
        assert job()["status"] == "done"
        print(flush=True)
"""


@contextlib.contextmanager
def safe_for_the_grace():
    """A read or a commit may be refused only if it outlasts the grace, as one can on a busy machine."""
    started = time.monotonic()
    try:
        yield
    except ExpiredError:
        if time.monotonic() - started < GRACE - 1:  # Some stores keep whole seconds.
            raise


@pytest.mark.parametrize("store", clouds.HOMES)
def test_killing_optimize_and_gc_loses_and_doubles_nothing_and_readers_see_no_error(minio, store, request):
    url, done = f"{clouds.new_bucket(store, request)}/corpus", threading.Event()
    write_corpus(url, [0], name="first", picture=16)

    def write(name):
        with rollmill.Writer(url, name=name, commit_interval=0) as writer:
            count = 0
            while not done.wait(0.3):
                with safe_for_the_grace():
                    assert writer.add(make_episode(count, picture=16), key=f"e{count}", seed=count)
                    count += 1
        return [f"{name}/e{number}" for number in range(count)]

    def check(episode):
        expected = make_episode(episode.seed, picture=16)
        np.testing.assert_array_equal(episode["observation/image"], expected["observation"]["image"])
        np.testing.assert_array_equal(episode["action"], expected["action"])

    def read():
        seen, reads = set(), 0
        while not done.wait(0.05):
            with safe_for_the_grace():
                corpus = rollmill.open(url)
                assert seen <= (seen := set(ids(corpus)))
                assert len(seen) == len(corpus)
                check(corpus[reads * 7 % len(corpus)])
                reads += 1
        return reads

    def operations():
        return {commit["operation"] for commit in rollmill.log(url, limit=None)["commits"]}

    def kill_one(first, seconds, once_committed=frozenset()):
        with subprocess.Popen([sys.executable, "-c", MAINTAINER, url, first], stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                while once_committed and not once_committed <= operations():
                    assert process.stdout.readline()
                time.sleep(seconds)
                assert process.poll() is None
            finally:
                process.kill()

    delays = random.Random(0)
    with ThreadPoolExecutor(3) as pool:
        try:
            writers, reader = [pool.submit(write, name) for name in ("a", "b")], pool.submit(read)
            for number in range(KILLS):
                kill_one(("optimize", "gc")[number % 2], delays.uniform(0.1, 1.5))
            kill_one("gc", delays.uniform(0.1, 1.5), once_committed={"optimize", "gc"})
        finally:
            done.set()
    assert reader.result() > KILLS

    assert rollmill.optimize(url, workers=0, progress=False)["status"] == "done"
    rollmill.gc(url, older_than=0, force=True)
    corpus = rollmill.open(url)
    assert sorted(ids(corpus)) == sorted(["first/e0", *(id for writer in writers for id in writer.result())])
    for episode in corpus:
        check(episode)
    assert rollmill.verify(url, workers=0, progress=False)["ok"]
    assert len(Location.parse(f"{url}/shards").children()) == rollmill.info(url)["shards"]
