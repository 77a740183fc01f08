"""Encoding, decoding and copying of chunks, pictures and video."""
