"""Zarr stores of format 2 and 3 that are not ours: one model of an array, for converting and for rechunking."""
