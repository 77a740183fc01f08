"""Playing episodes: the environments of a worker, and the loops that step them."""
