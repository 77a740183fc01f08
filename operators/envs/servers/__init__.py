"""Clients of policy servers that the user runs. `clients` and `address` load without the extra `serve`."""
