"""Rewrite the signatures at the end of docs/api.md from the code: `python scripts/api_reference.py`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import rollmill
from rollmill.operators.training.dataset import SampleDataset
from rollmill.operators.training.pairs import Pairs
from rollmill.operators.training.statistics import Statistics
from rollmill.operators.training.steps import Steps
from rollmill.operators.training.stream import Stream
from rollmill.pipelines.editing.edit import Edit
from rollmill.pipelines.jobs import JOBS

PAGE = Path(__file__).parents[1] / "docs/api.md"
HEADING = "## Signatures"
WIDTH = 116
MADE_BY_USERS = [rollmill.Writer, rollmill.Recorder, rollmill.VectorRecorder, rollmill.PolicyOutput]
HANDED_OUT = [rollmill.Corpus, rollmill.Episode, rollmill.Dataset, Edit, SampleDataset, Stream, Steps, Pairs]
HANDED_OUT += [rollmill.Mix, rollmill.Normalizer, Statistics]


def signature(name, function):
    """Without types, which `help()` has."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    words = re.sub(r"<object object at \w+>|Ellipsis", "...", str(inspect.Signature(parameters))).split(", ")
    lines = [name + words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) > WIDTH:
            lines[-1] += ","
            lines.append(f"    {word}")
        else:
            lines[-1] += f", {word}"
    return "\n".join(lines)


def members(kind) -> Iterator[str]:
    own = [base for base in kind.__mro__ if base.__module__.startswith("rollmill")]
    for name in dict.fromkeys(name for base in own for name in vars(base) if not name.startswith("_")):
        if inspect.isroutine(getattr(kind, name)) and not hasattr(getattr(kind, name), "attrname"):
            yield signature(f"{kind.__name__}.{name}", getattr(kind, name))


def section(title, lines):
    return f"### {title}\n\n```text\n" + "\n".join(lines) + "\n```\n"


def page():
    making = [signature(name, getattr(rollmill, name)) for name in ("open", "edit", "mix", "Part")]
    making += [signature(kind.__name__, kind) for kind in MADE_BY_USERS]
    making.append(signature("rotations.convert", rollmill.rotations.convert))
    parts = [
        f"{HEADING}\n\n`scripts/api_reference.py` writes these from the code. `help()` adds the types.\n",
        section("Opening and writing", making),
        section("Methods", [line for kind in [*HANDED_OUT, *MADE_BY_USERS] for line in members(kind)]),
        section("Job functions", [signature(name, getattr(rollmill, name)) for name in JOBS]),
    ]
    return PAGE.read_text().partition(HEADING)[0].rstrip() + "\n\n" + "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
