"""The corpus on storage: snapshots, commits, the index and shards. `docs/format.md` specifies it."""
