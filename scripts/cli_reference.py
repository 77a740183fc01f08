"""Print docs/cli.md from the commands themselves: `python scripts/cli_reference.py > docs/cli.md`."""

import typer

from rollmill.cli.app import app
from rollmill.cli.help import SECTIONS

INTRODUCTION = """\
# Command line

`scripts/cli_reference.py` writes this page from the same text that `rollmill COMMAND --help` shows.

Sources come first and the destination last. A location is a path or an fsspec URL, and `CORPUS@7` or `CORPUS@TAG`
names a snapshot. An option marked with * may be repeated. Reports go to stdout, and progress and errors to stderr.

| exit status | meaning |
|---|---|
| 0 | done, or stopped cleanly at `--time-limit` |
| 1 | failed, interrupted, found a fault, or left an export unfinished |
| 2 | wrong usage |
| 3 | done, but some input was skipped |

| variable | meaning |
|---|---|
| `AWS_…`, `AZURE_STORAGE_…`, `HF_…` | credentials and endpoints; see [stores](stores.md) |
| `RAY_ADDRESS`, `RAY_AUTH_TOKEN` | the [cluster](cluster.md) to use, and its token |
| `ROLLMILL_NODE_WAIT` | how long a job waits for a node that has what it needs; 10 minutes by default |
| `ROLLMILL_SPOOL` | where a [recorder](record.md#safety) keeps episodes until they are committed |
| `TMPDIR` | where long episodes and unfinished shards are staged |

## Shared options

Every command takes `--json`, `--debug` and `--verbose`. Each says below which of the others it takes.
"""
EVERYWHERE = ("--json", "--debug", "--verbose")
SHARED = ("--dry-run", "--time-limit", "--address", "--workers", "--storage-option", "--source-option", *EVERYWHERE)


def row(parameter, context):
    name, text = (part.replace("|", "\\|").replace("  [", " [") for part in parameter.get_help_record(context))
    return f"| `{name}`{'*' * parameter.multiple} | {text} |"


def lines():
    commands = typer.main.get_command(app).commands
    context = typer.Context(commands["convert"])
    shared = {each.opts[0]: row(each, context) for each in commands["convert"].params if each.opts[0] in SHARED}
    yield from (INTRODUCTION, "| option | meaning |", "|---|---|", *(shared[name] for name in SHARED))
    for title, names in SECTIONS.items():
        yield f"\n## {title}"
        for name in names:
            command = commands[name]
            context = typer.Context(command)
            yield f"\n### {name}\n\n`rollmill {name} {' '.join(command.collect_usage_pieces(context)[:-1])}`"
            yield f"\n{' '.join(command.help.split())}"
            rows = {each.opts[0]: row(each, context) for each in command.params if each.param_type_name == "option"}
            if own := [text for text in rows.values() if text not in shared.values()]:
                yield from ("\n| option | meaning |", "|---|---|", *own)
            if taken := [f"`{flag}`" for flag in SHARED if rows.get(flag) == shared[flag] and flag not in EVERYWHERE]:
                yield f"\nAlso {', '.join(taken)}."


if __name__ == "__main__":
    print(*lines(), sep="\n")
