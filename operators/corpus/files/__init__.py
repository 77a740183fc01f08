"""The files of a corpus: names, checksums and caches."""
