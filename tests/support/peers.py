"""Where `scripts/peers` installs other tools."""

import os
import sysconfig
from pathlib import Path

TOOLS = Path(os.environ.get("ROLLMILL_TOOLS", Path(__file__).parents[2] / ".tools")).absolute()
TORCH = TOOLS / f"torch-{sysconfig.get_python_version()}"
