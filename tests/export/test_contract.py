import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.cli import run_json
from support.export_contract import ExportContract

from rollmill.errors import UserCodeError
from rollmill.operators.exports.registry import EXPORTS
from rollmill.operators.storage import Location

GUIDE = Path(__file__).parents[2] / "docs/add-an-export.md"


class TestMinari(ExportContract):
    format, name = "minari", "demo-v0"


class TestRobomimic(ExportContract):
    format, name = "robomimic", "demo.hdf5"


class TestReplayBuffer(ExportContract):
    format, name = "replay-buffer", "demo.zarr"
    kill_stride = 17  # It has many files, and lands as the other folders do.


class TestPreferenceZip(ExportContract):
    format, name = "preference", "pairs.zip"
    kill_stride = 17  # Most changes are to its draft, which has many files.


class TestLeRobot(ExportContract):
    format, name = "lerobot", "demo"


class TestLeRobotV2(ExportContract):
    format, name = "lerobot-v2.1", "demo"
    kill_stride = 17  # It has many files, and lands as the other folders do.


class TestGroot(ExportContract):
    format, name = "groot", "demo"
    kill_stride = 17  # It has many files, and lands as the other folders do.


class TestRlds(ExportContract):
    format, name = "rlds", "demo"


def test_every_built_in_format_runs_the_contract():
    assert {suite.format for suite in ExportContract.__subclasses__()} >= set(EXPORTS.built_in)


class TestTheGuidesPlugin(ExportContract):
    format, name = "takes", "takes"

    def read_actions(self, place, scratch):
        index = json.loads((place / "index.json").read())
        files = [(place / f"takes/{number}.npz").read() for number in range(len(index["steps"]))]
        return [np.load(io.BytesIO(file))[f"arr_{index['columns'].index('action')}"] for file in files]

    @pytest.fixture(autouse=True)
    def installed(self, tmp_path_factory, monkeypatch):
        site = tmp_path_factory.mktemp("site")
        (site / "takes_plugin.py").write_text(re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1])
        (site / "takes-1.0.dist-info").mkdir()
        (site / "takes-1.0.dist-info/METADATA").write_text("Name: takes\nVersion: 1.0\n")
        (site / "takes-1.0.dist-info/entry_points.txt").write_text(
            "[rollmill.exports]\ntakes = takes_plugin:TakesTarget\nbroken = takes_plugin:Absent\n"
        )
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
        vars(EXPORTS).pop("_plugins", None)  # A process looks for plug-ins once.
        yield
        vars(EXPORTS).pop("_plugins", None)
        sys.modules.pop("takes_plugin", None)

    def test_one_that_does_not_load_is_named(self):
        with pytest.raises(UserCodeError, match="'broken' from takes_plugin:Absent"):
            EXPORTS.load("broken")

    @pytest.mark.slow
    def test_the_command_runs_it_on_workers(self, corpus, tmp_path, check):
        assert run_json("export", corpus.url, tmp_path / "out", "--format", "takes", "--workers", 1)["workers"] == 1
        check(Location.parse(tmp_path / "out"), None)
