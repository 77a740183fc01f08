"""These tests run in the environment of `scripts/peers` that holds rollmill beside LeRobot and PyTorch."""

import os
from importlib.util import find_spec

import pytest
from support.peers import TOOLS

os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_pycollect_makemodule():
    if find_spec("lerobot") is None:
        pytest.exit(f"These tests need LeRobot. Run scripts/peers, and then {TOOLS}/lerobot/bin/pytest tests/interop.")
