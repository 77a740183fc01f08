"""Where `scripts/peers` installs other tools."""

import os
from pathlib import Path

TOOLS = Path(os.environ.get("ROLLMILL_TOOLS", Path(__file__).parents[2] / ".tools")).absolute()
