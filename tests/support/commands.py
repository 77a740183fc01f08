"""Running a command in this process, which saves the second that `cli.run` takes to start another."""

import json

from typer.testing import CliRunner

from rollmill.cli.app import app


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def invoke_json(*arguments, **options):
    return json.loads(invoke(*arguments, "--json", **options).stdout)
