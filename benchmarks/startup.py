"""How long it takes to start."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target

_STARTS = 5
_FLOOR = "import numpy, pyarrow"


def _start(arguments: tuple[str, ...], _: Path) -> Done:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package is compiled.
    for _run in range(_STARTS):
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, env=environment)
    return Done(_STARTS)


@contextmanager
def _starts(arguments: tuple[str, ...], _: Setting) -> Iterator[dict[str, Contender]]:
    yield {ROLLMILL: partial(_start, arguments), _FLOOR: partial(_start, ("-c", _FLOOR))}


BENCHMARKS = [
    Benchmark(name, "start", partial(_starts, arguments), (Target(_FLOOR, 1.5),), "wall")
    for name, arguments in {
        "rollmill --help": ("-m", "rollmill", "--help"),
        "import rollmill": ("-c", "import rollmill"),
    }.items()
]
