"""Fixtures for the real services. The helpers behind them are in `support/`."""

import os

from support import offline

offline.apply()  # Before anything imports Ray or an S3 client.

pytest_plugins = ["support.fixtures"]


def pytest_sessionfinish(session):
    """CI installs everything, so a skip there is a test that quietly stopped running."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = [r for r in reporter.stats.get("skipped", ()) if "empty parameter set" not in str(r.longrepr)]
    if os.environ.get("CI") and skipped:
        reporter.write_line(f"Nothing may be skipped in CI: {[report.nodeid for report in skipped]}")
        session.exitstatus = 1
