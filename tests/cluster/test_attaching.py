"""Jobs on a cluster whose nodes have none of the user's files or settings."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli
from support.cluster import addresses, title
from support.episodes import write_corpus
from support.s3 import SECRET

import rollmill

pytestmark = pytest.mark.slow

WORLD = """
from pathlib import Path

import gymnasium as gym

from parts.length import STEPS


class World(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(100), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return int(Path("assets/start.txt").read_text()), {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, self.count == STEPS, False, {}


def always_one(observation_space, action_space):
    return lambda observation: 1
"""


@pytest.fixture
def project(tmp_path):
    files = {"world.py": WORLD, "parts/length.py": "STEPS = 3", "assets/start.txt": "42", ".env": "NOT_FOR_THE_CLUSTER"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def counter(cluster, name):
    return sum(map(float, re.findall(rf'ray_rollmill_{name}_total{{.*command="collect".*}} (\S+)', cluster.metrics())))


def test_a_submitted_job_uses_the_users_folder_and_storage_settings_and_shows_no_secret(cluster, bucket, project):
    (project / "job.yaml").write_text(f"""
        corpus: {bucket}/corpus
        storage_options: {{secret: "${{AWS_SECRET_ACCESS_KEY}}", key: "${{AWS_ACCESS_KEY_ID}}"}}
        steps:
          - collect: {{env: "world:World", policy: "world:always_one", episodes: 20}}
    """)
    before = counter(cluster, "episodes")
    command_lines = set()
    job = cli.start("run", project / "job.yaml", "--submit", cluster.dashboard, "--json")
    cli.wait_until(lambda: command_lines.update(map(title, cluster.processes())) or job.poll() is not None, 400)
    out, err = job.communicate()

    assert job.returncode == 0, out + err
    assert '"submission_id": "rollmill-' in out
    assert "collect: 20/20 episodes" in err
    corpus = rollmill.open(f"{bucket}/corpus")
    assert len(corpus) == 20
    assert (corpus[19]["observation"].tolist(), corpus[19]["action"].tolist()) == ([42, 1, 2, 3], [1, 1, 1])

    cli.wait_until(lambda: counter(cluster, "episodes") == before + 20 and counter(cluster, "bytes") > 0)
    assert any("rollmill run" in line for line in command_lines)
    assert SECRET not in "".join([*command_lines, out, err])
    left_on_nodes = [file for file in cluster.folder.glob("session_2*/**/*") if file.is_file()]
    assert any(file.name.startswith("job-driver-") for file in left_on_nodes)
    for secret in (SECRET.encode(), b"NOT_FOR_THE_CLUSTER"):
        assert [file for file in left_on_nodes if file.exists() and secret in file.read_bytes()] == []
    assert addresses(cluster.processes()) - {"::1"} == {"127.0.0.1"}


def test_the_cells_of_a_matrix_share_a_cluster_and_the_users_folder(cluster, bucket, project):
    (project / "job.yaml").write_text(f"""
        corpus: {bucket}/corpus
        collect: {{env: "world:World", policy: "world:always_one", episodes: 2, matrix: {{max_steps: [1, 2]}}}}
    """)
    cli.run_json("run", project / "job.yaml", "--address", cluster.address)

    corpus = rollmill.open(f"{bucket}/corpus")
    assert {episode.id: episode["observation"].tolist() for episode in corpus} == {
        f"max_steps={steps}/{number}": [42, 1, 2][: steps + 1] for steps in (1, 2) for number in (0, 1)
    }


def test_a_detached_job_runs_on_and_a_failed_one_reports_its_error(cluster, url):
    write_corpus(url)
    Path(url + ".yaml").write_text(f"{{corpus: {url}, delete: {{where: seed = 1}}}}")
    assert "ray job logs" in cli.run("run", url + ".yaml", "--submit", cluster.dashboard, "--detach").stdout

    Path(url + ".yaml").write_text(f"{{corpus: {url}-missing, steps: [info]}}")
    report = cli.run_json("run", url + ".yaml", "--submit", cluster.dashboard, status=1)

    assert (report["error"]["code"], report["steps"]) == ("not-found", [{"step": "info", "status": "failed"}])
    cli.wait_until(lambda: cli.committed(url) == 3)


def test_a_local_path_that_workers_do_not_share_is_refused_before_anything_is_written(cluster, tmp_path):
    write_corpus(tmp_path / "source")
    unshared = "/proc/self/cwd/corpus"  # Each process has its own.
    result = cli.run("convert", tmp_path / "source", unshared, "--address", cluster.address, cwd=tmp_path, status=1)

    assert f"{unshared} is a local path, and the workers on" in result.stderr
    assert os.listdir(tmp_path) == ["source"]


def test_a_store_that_only_the_driver_can_reach_is_reported(cluster, bucket, proxy, tmp_path):
    write_corpus(f"{bucket}/corpus")
    (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id=testkey\naws_secret_access_key={SECRET}")
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    environment["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / "credentials")
    result = cli.run("verify", f"{bucket}/corpus", "--address", cluster.address, env=environment, status=1)

    assert f"cannot reach {bucket}/corpus, though the driver can" in result.stderr
    assert "no credentials were found" in result.stderr


def test_workers_with_another_rollmill_are_refused(cluster, url, tmp_path):
    write_corpus(url)
    shutil.copytree(Path(rollmill.__file__).parent, tmp_path / "rollmill")
    with (tmp_path / "rollmill/pipelines/info.py").open("a") as file:
        file.write("# Another build.\n")
    node = cluster.add_node(PYTHONPATH=str(tmp_path)).wait()
    try:
        result = cli.run("verify", url, "--address", cluster.address, cwd=url, status=1)
        report = cli.run_json("doctor", url, "--address", cluster.address, cwd=url, status=1)
    finally:
        cluster.remove_node(node)

    assert re.search(r"have rollmill \S+ \(\w+\), and the driver has rollmill", result.stderr)
    checks = [check for machine in report["machines"] for check in machine["checks"]]
    assert [check["check"] for check in checks if check["outcome"] == "fault"] == ["versions"]
    names = [check["check"] for check in checks]
    assert (names.count("create-if-absent"), names.count("driver's clock")) == (6, 5)


DEMAND = """
import itertools, json, sys
from ray._private import state
from rollmill.pipelines.runtime import RunOptions, Runtime
from support.clocks import time_limit_held_until

absent = {"resources": {"absent": 1}}
with Runtime("wait", RunOptions(address=sys.argv[1])) as runtime:
    runtime.require()
    before = len(state.actors())
    for actors in (True, False):
        taken = []
        pieces = (taken.append(number) for number in itertools.count())
        with time_limit_held_until(lambda: taken), Runtime("wait", RunOptions(time_limit=2)) as brief:
            brief.run(str, pieces, print, total=1000, seconds=3600, resources=absent, actors=actors)
    print(json.dumps([runtime.expected_workers(3600), len(state.actors()) - before, len(taken)]))
"""


def test_a_job_asks_for_its_whole_need_at_once_and_still_stops_on_time(cluster):
    """What waits is what an autoscaler sees. An hour of work is worth 60 workers."""
    tests = Path(__file__).parents[1]  # For it to import `support`.
    out = subprocess.check_output([sys.executable, "-c", DEMAND, cluster.address], text=True, cwd=tests)

    assert json.loads(out) == [60, 60, 60]


def test_a_job_says_what_it_waits_for_and_uses_the_node_that_joins(cluster, url):
    command = ["collect", "CartPole-v1", url, "--episodes", 5, "--gpus-per-worker", 0.5, "--address", cluster.address]
    job = cli.start(*command)
    assert "needs 1 CPU and 0.5 GPU, which no node can supply" in job.stderr.readline()
    node = cluster.add_node("--num-gpus=1")
    try:
        out, err = job.communicate()
    finally:
        cluster.remove_node(node)

    assert job.returncode == 0, out + err
    assert cli.committed(url) == 5
    assert [file.name for file in Path(url).glob(".*")] == [".reserve"]
