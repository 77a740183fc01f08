"""Parquet and Arrow files that are not ours, read in bounded memory."""
