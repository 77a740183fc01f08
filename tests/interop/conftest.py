import sys

import pytest
from support.peers import TOOLS, TORCH

sys.path.append(str(TORCH))  # Last, so that the project's own packages win. Spawned workers inherit it.


def pytest_pycollect_makemodule():
    if not TORCH.is_dir():
        pytest.exit(f"These tests need the tools in {TOOLS}. Install them with scripts/peers.")
