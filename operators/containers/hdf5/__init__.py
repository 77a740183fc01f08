"""HDF5 files that are not ours, on disk or in a bucket."""
