"""The `view` command."""

import contextlib
import os
import signal
import sys
import threading
import webbrowser
from typing import Annotated, Any, NoReturn

from ...operators.options import Flag, Switch
from ...operators.strict_json import to_strict_json
from ...pipelines.options.shared import CorpusAccess, SnapshotUrl
from .declaration import add_command
from .output import print_lines


class _ViewOptions(CorpusAccess):
    """Browse a corpus and play its episodes in a web page, which only this machine can reach."""

    url: SnapshotUrl
    port: Annotated[int | None, Flag("P", "By default 8750, or a free one if that is taken.", least=0, most=65535)] = (
        None
    )
    edit: Annotated[bool, Switch("Allow marking success, deleting and voting.")] = False
    findings: Annotated[str | None, Flag("FILE", "Show a report saved by lint --output.")] = None
    browser: Annotated[
        bool, Switch("Open the page, when run from a terminal on a desktop.", "--browser/--no-browser")
    ] = True


def _view(as_json: bool, url: str, edit: bool, browser: bool, **keywords: Any) -> NoReturn:
    from ...viewer import Viewer

    with Viewer(url, edit=edit, **keywords) as viewer:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            _announce(viewer.url, edit, as_json)
            if browser and _has_desktop():
                webbrowser.open(viewer.url)
            threading.Event().wait()
    sys.exit(0)  # The report was printed at the start.


def _announce(url: str, edit: bool, as_json: bool) -> None:
    stdout = sys.__stdout__
    assert stdout is not None
    if as_json:
        line = to_strict_json({"url": url, "edit": edit})
    elif edit:
        line = f"The viewer is at {url} (edits allowed). Ctrl-C stops it."
    else:
        line = f"The viewer is at {url} (read-only). Ctrl-C stops it."
    print_lines([line], stdout)
    stdout.flush()


def _has_desktop() -> bool:
    """Whether a page can open in a window. Elsewhere a text browser would take over the terminal."""
    has_screen = sys.platform == "darwin" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    return has_screen and sys.stderr.isatty() and "SSH_CONNECTION" not in os.environ


add_command("view", _ViewOptions, lambda report: (), "view s3://lab/corpus --edit", _view)
