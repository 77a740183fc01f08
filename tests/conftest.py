"""Fixtures for the real services. The helpers behind them are in `support/`."""

from support import offline

offline.apply()  # Before anything imports Ray or an S3 client.

pytest_plugins = ["support.fixtures"]
