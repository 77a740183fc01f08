"""Programs written against a release keep working: `data/interface.txt` pins each name, argument, default and flag.

Add a line when the interface grows, and never change or remove one. Run as a script, this prints today's lines.
"""

import dataclasses
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import rollmill
from rollmill.cli.app import app
from rollmill.operators.recording.session import RecorderStats
from rollmill.operators.training.dataset import SampleDataset
from rollmill.operators.training.normalizer import Scaling
from rollmill.operators.training.pairs import Pairs
from rollmill.operators.training.statistics import Statistics
from rollmill.operators.training.steps import Steps
from rollmill.operators.training.stream import Stream
from rollmill.pipelines.editing.edit import Edit

ROOT = Path(__file__).parents[1]
# Users are handed these, and do not make them.
HANDED_OUT = [rollmill.Corpus, rollmill.Dataset, rollmill.Episode, Edit, Pairs, RecorderStats, SampleDataset]
HANDED_OUT += [Scaling, Statistics, Steps, Stream, rollmill.Normalizer, rollmill.Mix]
PROTOCOLS = {"__len__", "__iter__", "__getitem__", "__getitems__", "__contains__", "__enter__"}
ONLY = {
    "Contents": {"__len__", "arrays", "episodes", "note_left_out"},
    "ColumnType": {"dtype", "shape"},
    "EpisodeData": set(),
    "LazyColumn": {"read"},
    "Notes": {"left_out", "filled", "changed"},
    "Target": {
        *("parallel", "takes", "holds_pairs", "entries", "last_file"),
        *("prepare", "pieces", "begin", "write", "finish", "pause", "resume"),
    },
    "Location": {
        *("parse", "name", "parent", "read", "read_ranges", "info", "exists", "children", "files"),
        *("write", "writing"),
    },
    "Scaling": {"mode", "scale", "offset", "normalize", "denormalize"},
}
# By these the built-in formats keep to what earlier releases stored. They are not for other formats.
INTERNAL = {"Source": {"absent_cameras", "later_metadata", "stored_metadata", "stored_shapes"}}


def function_lines(path, function):
    yield f"{path}()"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{path}(**=...)"
            continue
        shown = "..." if type(parameter.default) is object else repr(parameter.default)
        default = "" if parameter.default is parameter.empty else f"={shown}"
        yield f"{path}({'' if parameter.kind is parameter.KEYWORD_ONLY else f'{place}: '}{parameter.name}{default})"


def class_lines(path, kind):
    yield path
    if issubclass(kind, BaseException):
        bases = [base.__name__ for base in kind.__mro__[1:] if base not in (Exception, BaseException, object)]
        yield from (f"{path} is a {base}" for base in bases)
        yield from (
            f"{path}.{name} = {getattr(kind, name)!r}" for name in ("code", "exit_status") if hasattr(kind, name)
        )
        return
    if kind not in HANDED_OUT and kind.__name__ not in ("Location", "Contents", "Notes", "Target"):
        yield from function_lines(path, kind.__init__ if inspect.isfunction(kind.__init__) else kind)
    names = {name for base in kind.__mro__ if base.__module__.startswith("rollmill") for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    names -= INTERNAL.get(kind.__name__, set())
    for name in ONLY.get(kind.__name__, {name for name in names if name[0] != "_" or name in PROTOCOLS}):
        if name not in PROTOCOLS and callable(member := getattr(kind, name, None)):
            yield from function_lines(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}"


def module_lines(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from module_lines(value)
        else:
            yield from (class_lines if inspect.isclass(value) else function_lines)(path, value)


def command_lines():
    for name, command in typer.main.get_command(app).commands.items():
        for place, each in enumerate(command.params):
            flags = [f"{place}: {each.name}"] if each.param_type_name == "argument" else each.opts + each.secondary_opts
            detail = " required" if each.required else f" = {each.default!r}"
            yield from (f"$ {name} {flag}{'*' * (each.multiple or each.nargs < 0)}{detail}" for flag in flags)


def interface():
    handed_out = [kind for kind in HANDED_OUT if kind.__name__ not in rollmill.__all__]
    others = [line for kind in handed_out for line in class_lines(kind.__name__, kind)]
    return {*module_lines(rollmill), *others, *command_lines()}


def test_the_interface_is_the_pinned_one():
    pinned, present = set((ROOT / "tests/data/interface.txt").read_text().splitlines()), interface()
    with_any_default = {re.sub(r"\((\w+)=.*\)$", r"(\1=...)", line) for line in present}
    # What was required may have become optional.
    as_required = {re.sub(r" = None$", " required", line).replace("=None)", ")") for line in present}
    assert sorted(pinned - present - with_any_default - as_required) == [], "Programs that use these would break."
    assert sorted(present - pinned) == [], "Pin these, if they are to be public for good."


def test_the_api_reference_names_everything():
    page = (ROOT / "docs/api.md").read_text().replace("`rollmill.errors", "`errors")
    assert [name for name in (*rollmill.__all__, *rollmill.errors.__all__) if f"`{name}" not in page] == []


@pytest.mark.slow
def test_the_command_reference_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/cli_reference.py"], encoding="utf-8")
    assert (ROOT / "docs/cli.md").read_text() == written


def test_the_signatures_in_the_api_reference_are_current():
    page = runpy.run_path(str(ROOT / "scripts/api_reference.py"))["page"]
    assert (ROOT / "docs/api.md").read_text() == page()


if __name__ == "__main__":
    print(*sorted(interface()), sep="\n")
