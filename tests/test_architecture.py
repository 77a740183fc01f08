"""Imports point down, and the heavy ones wait until they are needed."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the top. A module may import from its own layer and those below; the longest matching name decides.
LAYERS = [
    "rollmill",
    "rollmill.pipelines",
    "rollmill.pipelines.runtime",
    "rollmill.pipelines.options",
    "rollmill.operators.exports",
    "rollmill.operators.rechunk",
    "rollmill.operators.formats",
    "rollmill.operators.containers",
    "rollmill.operators.recording",
    "rollmill.operators.lint",
    "rollmill.operators.query",
    "rollmill.operators.transforms",
    "rollmill.operators.training",
    "rollmill.operators.corpus",
    "rollmill.operators.codecs",
    "rollmill.operators",
]
# What containers may take from formats, which know nothing of any one format.
SHARED_WITH_CONTAINERS = tuple(f"rollmill.operators.formats.{name}." for name in ("candidate", "documents", "rows"))
NEVER = {"torch", "tensorflow", "lerobot", "minari", "PIL", "cv2"}


def layer(module):
    return LAYERS.index(max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len))


def imports():
    for top in ("rollmill", "pipelines", "operators"):
        for path in (ROOT / top).rglob("*.py"):
            parts = ("rollmill",) * (top != "rollmill") + path.relative_to(ROOT).with_suffix("").parts
            module, package = ".".join(parts), ".".join(parts[:-1])
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    yield from ((module, alias.name) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    yield from ((module, f"{base}.{alias.name}") for alias in node.names)


IMPORTS = list(imports())


def test_imports_point_down():
    ours = [(module, target) for module, target in IMPORTS if target.startswith("rollmill")]
    assert len(ours) > 500
    upward = [(module, target) for module, target in ours if layer(target) < layer(module)]
    for module, target in upward:
        assert module.startswith("rollmill.operators.containers."), (module, target)
        assert target.startswith(SHARED_WITH_CONTAINERS), (module, target)


def test_operators_never_import_ray_and_nothing_imports_a_trainer():
    for module, target in IMPORTS:
        library = target.partition(".")[0]
        assert library not in NEVER, module
        assert library != "ray" or not module.startswith("rollmill.operators."), module


@pytest.mark.parametrize(
    ("code", "allowed"), [("import rollmill.cli", set()), ("import rollmill; rollmill.open", {"numpy", "pyarrow"})]
)
def test_heavy_libraries_load_only_when_needed(code, allowed):
    heavy = {"numpy", "pyarrow", "ray", "av", "duckdb", "h5py", "zarr", "s3fs", "gymnasium", "imagecodecs", "pydantic"}
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert heavy & set(loaded.split()) == allowed
