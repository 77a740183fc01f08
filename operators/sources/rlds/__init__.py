"""RLDS episodes in a TFDS folder."""
