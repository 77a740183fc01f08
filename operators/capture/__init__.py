"""From an environment's steps to episodes, for the recorders and for `collect`."""
