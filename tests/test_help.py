"""Every command explains itself with an example that is valid, and shells can complete it."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.cli.help import SECTIONS

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", [None, *COMMANDS])
def test_help_has_an_example_that_parses(name):
    result = CliRunner().invoke(app, [name, "--help"] if name else ["--help"])
    assert result.exit_code == 0
    examples = re.findall(r"\brollmill (.+)", result.output.partition("Example:")[2])
    assert examples
    for example in examples:
        shown, *arguments = shlex.split(example)
        assert shown == (name or shown)
        COMMANDS[shown].make_context(shown, arguments)  # Raises on an unknown option, a bad value or a missing one.


def test_the_help_lists_every_command():
    assert sorted(name for names in SECTIONS.values() for name in names) == sorted(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_is_described(name):
    assert COMMANDS[name].help
    assert [parameter.name for parameter in COMMANDS[name].params if not parameter.help] == []


@pytest.mark.slow
def test_bash_completes_commands_options_values_and_paths():
    script = """
        eval "$(rollmill --show-completion)"
        function=$(complete -p rollmill | sed -E 's/.*-F ([^ ]+).*/\\1/')
        try() { COMP_WORDS=(rollmill "$@"); COMP_CWORD=$#; $function rollmill; echo "${COMPREPLY[*]}"; }
        try vi; try view --ed; try lint corpus --skip fro; try info my-fol
        complete -p rollmill
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    *completions, rule = result.stdout.splitlines()
    assert completions == ["view", "--edit", "frozen-camera", ""], result.stderr
    assert "-o default" in rule  # Where rollmill offers nothing, bash offers paths.
