"""The package works away from the checkout, where the links to `operators` and `pipelines` must have become folders."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from support.cli import run_json

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_collects(origin, tmp_path):
    project, site, work = tmp_path / "project", tmp_path / "site", tmp_path / "work"
    for folder in ("rollmill", "operators", "pipelines"):
        shutil.copytree(ROOT / folder, project / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, project)
    installer, plain = uv.find_uv_bin(), ("--no-build-isolation", "--python", sys.executable)
    if origin == "wheel":
        call(installer, "build", *plain, cwd=project)  # By way of the source archive.
        (requirement,) = project.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            call("git", *command.split(), cwd=project)
        requirement = f"git+file://{project}"
    call(installer, "pip", "install", *plain, "--no-deps", "--target", site, requirement)
    shutil.rmtree(project)
    (work / "pipelines").mkdir(parents=True)
    (work / "pipelines/__init__.py").write_text("raise AssertionError('a folder of the user was imported')")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}

    run_json("collect", "CartPole-v1", "corpus", "--episodes", 20, "--workers", int(origin == "wheel"), **options)

    assert run_json("info", "corpus", **options)["episodes"] == 20
    home = subprocess.check_output(
        [sys.executable, "-c", "import rollmill.operators as o; print(o.__file__)"], **options
    )
    assert Path(home.decode().strip()).resolve().is_relative_to(site)
    assert [path.name for path in site.iterdir() if path.is_dir() and "." not in path.name and path.name != "bin"] == [
        "rollmill"
    ]
    pages = [
        path for path in (ROOT / "rollmill").rglob("*") if path.suffix in (".html", ".css", ".js", ".svg", ".typed")
    ]
    assert [path for path in pages if not (site / path.relative_to(ROOT)).exists()] == []
