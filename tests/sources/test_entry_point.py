"""The format in the guide, announced by an entry point as another package would, keeps the sources' contract."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.cli import run_json
from support.source_contract import SourceContract
from support.sources import Written, numbers

import rollmill
from rollmill.errors import UserCodeError
from rollmill.operators.sources import registry

GUIDE = Path(__file__).parents[2] / "docs/add-a-format.md"


class TestTakes(SourceContract):
    format = "takes"

    def write(self, folder):
        episodes = [{"observation": numbers(n, 6, 7), "action": numbers(n + 1, 5, 7)} for n in range(3)]
        for n, episode in enumerate(episodes):
            np.savez(folder / f"take_{n}.npz", joints=episode["observation"], targets=episode["action"])
        return Written(folder, episodes, fragile=folder / "take_1.npz")

    @pytest.fixture(autouse=True)
    def plugin(self, tmp_path_factory, monkeypatch):
        """The module of an installed package."""
        site = tmp_path_factory.mktemp("site")
        example = re.search(r"```python\n(.*?)\nnp\.savez", GUIDE.read_text(), re.DOTALL)[1]
        (site / "takes_source.py").write_text(example)
        (site / "takes-1.0.dist-info").mkdir()
        (site / "takes-1.0.dist-info/METADATA").write_text("Name: takes\nVersion: 1.0\n")
        (site / "takes-1.0.dist-info/entry_points.txt").write_text(
            "[rollmill.formats]\ntakes = takes_source:TakesSource\n"
        )
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
        vars(registry._SOURCES).pop("_plugins", None)  # A process looks for plug-ins once.
        yield site / "takes_source.py"
        vars(registry._SOURCES).pop("_plugins", None)
        sys.modules.pop("takes_source", None)

    def test_one_that_does_not_load_is_named(self, plugin, sample, url):
        plugin.write_text("")
        with pytest.raises(UserCodeError, match="'takes' from takes_source:TakesSource"):
            rollmill.convert(sample.path, url, workers=0, progress=False)

    @pytest.mark.slow
    def test_the_command_runs_it_on_workers(self, sample, url):
        assert run_json("convert", sample.path, url, "--format", "takes", "--workers", 1)["workers"] == 1
        self.check(rollmill.open(url), sample)
