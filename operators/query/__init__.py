"""SQL over the `episodes` and `steps` of a selection."""
