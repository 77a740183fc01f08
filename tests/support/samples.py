"""The optional folder of real sample datasets beside the checkout."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollmill.operators.sources.registry import format_names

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


def _converts(sample):
    return (sample.folder / "expected.npz").exists() and sample.about["format"] in format_names()


SAMPLES = {about.parent.name: Sample(about.parent) for about in sorted(SHARED.glob("datasets/*/about.json"))}
# Those of later formats lie apart. Some need the mapping that is their `options`.
_LATER = (Sample(about.parent) for about in sorted(SHARED.glob("datasets-next/*/about.json")))
LATER_SAMPLES = {sample.folder.name: sample for sample in _LATER if _converts(sample)}
