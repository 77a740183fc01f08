"""Fixtures for the real services, and the rules for skipping. The helpers behind them are in `support/`."""

import os
from collections import Counter

import pytest
from support import offline

offline.apply()  # Before anything imports Ray or an S3 client.

pytest_plugins = ["support.fixtures"]

NO_SAMPLES = "needs the real sample datasets, in ../shared or ROLLMILL_TEST_DATA"
LONG_FILES = {"test_faults.py", "test_docs.py"}  # For their few tests.
SERVICES = {"shared_ray", "s3_server", "gcs_server", "azure_server", "hub"}  # Fixtures that make a test slow.


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    from support.samples import SAMPLES

    for item in items:
        if SERVICES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        has_no_cases = any("empty parameter set" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skip"))
        if has_no_cases and not SAMPLES:
            item.add_marker(pytest.mark.skip(reason=NO_SAMPLES), append=False)

    # Files go to the processes in this order, so that no long one starts when the others are done.
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in LONG_FILES, -counts[item.path]))


def pytest_sessionfinish(session):
    """CI installs everything but the samples, so another skip there is a test that quietly stopped running."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = [report for report in reporter.stats.get("skipped", ()) if NO_SAMPLES not in str(report.longrepr)]
    if os.environ.get("CI") and skipped:
        reporter.write_line(f"Nothing may be skipped in CI: {[report.nodeid for report in skipped]}")
        session.exitstatus = 1
