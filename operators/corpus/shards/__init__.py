"""The inside of a shard: how each kind of column is laid out, written and read."""
