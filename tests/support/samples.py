"""The optional folder of real sample datasets beside the checkout."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SHARED = Path(os.environ.get("ROLLMILL_TEST_DATA", Path(__file__).parents[3] / "shared"))


@dataclass
class Sample:
    folder: Path

    @property
    def about(self):
        return json.loads((self.folder / "about.json").read_text())

    @property
    def path(self):
        return self.folder / self.about["path"]

    def expected(self):
        with np.load(self.folder / "expected.npz") as arrays:
            return dict(arrays)


SAMPLES = {about.parent.name: Sample(about.parent) for about in sorted(SHARED.glob("datasets/*/about.json"))}
