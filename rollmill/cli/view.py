"""The `view` command."""

import contextlib
import os
import signal
import sys
import threading
import webbrowser
from typing import Annotated

from typer import Context, Option

from . import options as opt
from .app import Report, command
from .output import print_lines, to_strict_json


@command(lambda report: (), "view s3://lab/corpus --edit")
def view(
    context: Context,
    corpus: opt.Snapshot,
    port: Annotated[
        int | None, Option(metavar="P", min=0, max=65535, help="By default 8750, or a free one if that is taken.")
    ] = None,
    edit: Annotated[bool, Option("--edit", help="Allow marking success, deleting and voting.")] = False,
    findings: Annotated[str | None, Option(metavar="FILE", help="Show a report saved by lint --output.")] = None,
    browser: Annotated[bool, Option(help="Open the page, when run from a terminal on a desktop.")] = True,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Browse a corpus and play its episodes in a web page, which only this machine can reach."""
    from ..viewer import Viewer

    options = opt.key_values(storage_option)
    with Viewer(corpus, port=port, edit=edit, findings=findings, storage_options=options) as viewer:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            _announce(viewer.url, edit, context.params["as_json"])
            if browser and _has_desktop():
                webbrowser.open(viewer.url)
            threading.Event().wait()
    sys.exit(0)  # The report was printed at the start.


def _announce(url: str, edit: bool, as_json: bool) -> None:
    stdout = sys.__stdout__
    assert stdout is not None
    sentence = f"The viewer is at {url} ({'edits allowed' if edit else 'read-only'}). Ctrl-C stops it."
    print_lines([to_strict_json({"url": url, "edit": edit}) if as_json else sentence], stdout)
    stdout.flush()


def _has_desktop() -> bool:
    """Elsewhere a text browser would take over the terminal."""
    has_screen = sys.platform == "darwin" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    return has_screen and sys.stderr.isatty() and "SSH_CONNECTION" not in os.environ
