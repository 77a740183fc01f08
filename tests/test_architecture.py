"""The tree keeps its order: imports point down, folders stay small, and a name has one meaning."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter, defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OPERATORS = """
    exports rechunk sources recording envs annotating capture lint query mixing transforms training
    corpus.writing corpus.comparing corpus.reading corpus.commits corpus.index corpus.shards corpus.files
    containers display codecs user_code model storage options
"""
PIPELINES = "runtime runtime.ray runtime.scheduling reports options"
# From the top. A module may import from its own layer and those below; the longest matching name decides.
LAYERS = [
    "rollmill",
    "rollmill.pipelines",
    *(f"rollmill.pipelines.{name}" for name in PIPELINES.split()),
    *(f"rollmill.operators.{name}" for name in OPERATORS.split()),
    "rollmill.operators",
]
NEVER = {"torch", "tensorflow", "lerobot", "minari", "PIL", "cv2"}
MOST_FILES = 15  # In a folder, without its `__init__.py`.


def modules():
    for top in ("rollmill", "pipelines", "operators"):
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield ".".join(parts if top == "rollmill" else ("rollmill", *parts)), ast.parse(path.read_text())


MODULES = dict(modules())


def folder(module):
    return module.rpartition(".")[0]


def layer(module):
    return LAYERS.index(max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len))


def imports():
    """Those inside functions and those for type checkers too."""
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), folder(module))
                yield from ((module, f"{base}.{alias.name}") for alias in node.names)


def home(target):
    candidates = (target, f"{target}.__init__", folder(target), f"{folder(target)}.__init__")
    return next(name for name in candidates if name in MODULES)


IMPORTS = list(imports())
OUR_IMPORTS = [(module, home(target)) for module, target in IMPORTS if target.startswith("rollmill")]


def test_imports_point_down():
    assert len(OUR_IMPORTS) > 500
    assert [(module, target) for module, target in OUR_IMPORTS if layer(target) < layer(module)] == []


@pytest.mark.parametrize("unit", [str, folder], ids=["modules", "folders"])
def test_imports_form_no_cycle(unit):
    graph = defaultdict(set)
    for module, target in OUR_IMPORTS:
        if unit(module) != unit(target) and module != "rollmill.__main__":
            graph[unit(module)].add(unit(target))
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20


def test_folders_stay_small():
    sizes = Counter(folder(module) for module in MODULES if not module.endswith("__init__"))
    assert {name: size for name, size in sizes.items() if size > MOST_FILES} == {}


def test_no_two_classes_share_a_name():
    classes = [node for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    names = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in names.items() if count > 1] == []


def test_operators_never_import_ray_and_nothing_imports_a_trainer():
    for module, target in IMPORTS:
        library = target.partition(".")[0]
        assert library not in NEVER, module
        assert library != "ray" or not module.startswith("rollmill.operators."), module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "allowed"), [("import rollmill.cli", set()), ("import rollmill; rollmill.open", {"numpy", "pyarrow"})]
)
def test_heavy_libraries_load_only_when_needed(code, allowed):
    heavy = {"numpy", "pyarrow", "ray", "av", "duckdb", "h5py", "zarr", "s3fs", "gymnasium", "imagecodecs", "pydantic"}
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert heavy & set(loaded.split()) == allowed
