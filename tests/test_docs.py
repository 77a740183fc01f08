"""The commands and code in the docs run, page by page, and their links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.sources.lerobot import write_lerobot
from support.sources.ros import write_log

import rollmill

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?^```(python|sh)\n((?s:.*?))^```", re.MULTILINE)


def runnable(page):
    return [(language, code) for excuse, language, code in BLOCK.findall(page.read_text()) if not excuse]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, tmp_path_factory, request):
    if any("hf://datasets/lerobot/pusht" in code for _, code in runnable(page)):
        write_lerobot(folder := tmp_path_factory.mktemp("source"))
        request.getfixturevalue("hub").push("lerobot/pusht", folder / "arm")
    if any("rollmill scan bags" in code for _, code in runnable(page)):
        write_log(tmp_path / "bags/take_1")
    shell = "__import__('subprocess').run(['bash', '-eo', 'pipefail', '-c', {!r}], check=True)\n"
    script = "".join(code if language == "python" else shell.format(code) for language, code in runnable(page))
    (tmp_path / "page.py").write_text(script)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_example_snapshot_is_a_real_one(tmp_path):
    (example,) = re.findall(r"(?s)```json\n(.*?)```", (ROOT / "docs/format.md").read_text())
    (tmp_path / "manifest").mkdir()
    compact = json.dumps(json.loads(example), sort_keys=True, separators=(",", ":"))
    for version in (0, 1):  # Only the newest is read.
        (tmp_path / f"manifest/{version:010}.json").write_text(compact)
    assert len(rollmill.open(tmp_path)) == 1
