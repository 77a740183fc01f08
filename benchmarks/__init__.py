"""Speed, as ratios to a floor or a peer measured in the same run. See `docs/benchmarks.md`."""
