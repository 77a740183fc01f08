"""Every job gives a clean run's result, whatever fails under it.

ROLLMILL_FAULTS=N runs the long suite instead: the jobs take turns until N faults have struck, at least one in twenty of
them a kill or a partition. With ROLLMILL_FAULT_HOSTS=1 the workers are separate hosts, whose links fail too.
"""

import itertools
import os
import random
from collections import Counter

import h5py
import numpy as np
import pytest
from support.chaos import STORE_FAULTS, Chaos
from support.episodes import write_corpus

import rollmill

from .hosts import Hosts

LEAST_FAULTS = int(os.environ.get("ROLLMILL_FAULTS", "0"))
STORE_FAULT_RATE = 0.2 if LEAST_FAULTS else 0.08  # The share of requests that fail.
QUICK = {
    "collect": ["kill worker", "kill driver", "kill head"],
    "convert": ["kill node", "pause worker"],
    "optimize": ["kill worker"],
    "annotate": ["kill worker"],
    "trim": ["kill worker"],
}
QUICK_ON_HOSTS = {
    "collect": ["slow link", "partition briefly", "kill node"],
    "convert": ["kill worker", "partition for long"],
    "optimize": ["partition briefly", "kill driver"],
    "annotate": ["partition for long"],
    "trim": ["slow link"],
}
LINKS = ["slow link", "partition briefly", "partition for long"]
KILLS = ["kill worker", "kill worker", "kill worker", "kill node", "kill driver"]
LAST = ["kill head", "pause worker", "pause head"]  # Nothing follows these, so that the job has to end by itself.


def collect(folder, bucket, s3, size):
    rollmill.collect("CartPole-v1", folder / "clean", 100 * size, seed=7, workers=0)
    return ["collect", "CartPole-v1", f"{bucket}/corpus", "--episodes", 100 * size, "--seed", 7, "--shard-size", "40kB"]


def convert(folder, bucket, s3, size):
    values = np.random.default_rng(0)
    with h5py.File(folder / "demos.hdf5", "w") as file:
        file.create_group("data").attrs["env_args"] = "{}"
        for number in range(8 * size):
            file[f"data/demo_{number}/actions"] = values.normal(size=(10, 7))
            file[f"data/demo_{number}/obs/front_image"] = values.integers(0, 255, (10, 32, 32, 3), np.uint8)
    source = s3.upload(folder / "demos.hdf5", f"{bucket}/demos.hdf5")
    rollmill.convert(source, folder / "clean", workers=0)
    return ["convert", source, f"{bucket}/corpus", "--task-size", "1"]


def optimize(folder, bucket, s3, size):
    for dataset in range(4 * size):
        write_corpus(folder / "clean", range(3), f"robot-{dataset}", picture=32, shard_size=1)
    s3.upload(folder / "clean", f"{bucket}/corpus")
    return ["optimize", f"{bucket}/corpus"]


def annotate(folder, bucket, s3, size):
    write_corpus(folder / "clean", range(24 * size))
    s3.upload(folder / "clean", f"{bucket}/corpus")
    rollmill.annotate(folder / "clean", "return_to_go", workers=0)
    return ["annotate", f"{bucket}/corpus", "return_to_go"]


def trim(folder, bucket, s3, size):
    """One episode of each dataset is trimmed, and one is split."""
    moves = np.random.default_rng(0).normal(size=(10, 3))
    for dataset in range(4 * size):
        with rollmill.Writer(folder / "clean", name=f"robot-{dataset}") as writer:
            for stretches in (1, 2):
                writer.add({"action": np.tile(np.pad(moves, ((4, 4), (0, 0))), (stretches, 1))}, key=str(stretches))
    s3.upload(folder / "clean", f"{bucket}/corpus")
    report = rollmill.trim(folder / "clean", idle=True, split=True, workers=0)
    assert report["trimmed"] == report["split"] == 4 * size
    return ["trim", f"{bucket}/corpus", "--idle", "--split"]


JOBS = [collect, convert, optimize, annotate, trim]


def kills_and_partitions(fired):
    return sum(count for fault, count in fired.items() if fault.startswith(("kill", "partition")))


@pytest.fixture
def run_under_faults(cluster, minio, cluster_proxy, tmp_path_factory):
    def run(prepare, faults, chance):
        """Returns the faults that struck."""
        folder, bucket = tmp_path_factory.mktemp(prepare.__name__), minio.new_bucket()
        command = prepare(folder, bucket, minio, len(faults))
        chaos = Chaos(cluster, cluster_proxy, chance, STORE_FAULT_RATE, impatient=not LEAST_FAULTS)

        report = chaos.run(command, faults)

        print(chaos.stderr)
        assert report["status"] == "done"
        assert set(faults) <= set(chaos.fired)
        assert set(STORE_FAULTS) & set(chaos.fired)
        assert rollmill.diff(folder / "clean", f"{bucket}/corpus", workers=0)["equal"]
        assert rollmill.verify(f"{bucket}/corpus", workers=0)["ok"]
        if prepare is optimize:
            assert rollmill.info(f"{bucket}/corpus")["shards"] == 4 * len(faults)
        assert "StackTrace" not in chaos.stderr
        assert "(raylet)" not in chaos.stderr
        return chaos.fired

    return run


if LEAST_FAULTS:

    @pytest.mark.timeout(1200 * (1 + LEAST_FAULTS // 100))
    def test_round_after_round_equals_a_clean_run(cluster, run_under_faults):
        fired, faults = Counter(), KILLS + LINKS * isinstance(cluster, Hosts)
        for round, prepare, last in zip(itertools.count(), itertools.cycle(JOBS), itertools.cycle(LAST)):
            chance = random.Random(round)
            fired += run_under_faults(prepare, [*chance.sample(faults, len(faults)), last], chance)
            print(f"After {prepare.__name__}: {dict(fired)}")
            print(f"{fired.total():,} in all, of which {kills_and_partitions(fired):,} were kills or partitions.")
            if fired.total() >= LEAST_FAULTS and kills_and_partitions(fired) >= LEAST_FAULTS / 20:
                break

else:

    @pytest.mark.timeout(1200)
    @pytest.mark.parametrize("prepare", JOBS)
    def test_the_result_equals_a_clean_runs(cluster, run_under_faults, prepare):
        faults = (QUICK_ON_HOSTS if isinstance(cluster, Hosts) else QUICK)[prepare.__name__]
        run_under_faults(prepare, faults, random.Random(f"{prepare.__name__} 0"))
