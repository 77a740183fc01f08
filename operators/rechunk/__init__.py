"""New chunks and compressors for the arrays of plain Zarr stores."""
