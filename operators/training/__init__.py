"""Reading a corpus to train on it: steps, windows, transitions, streams, splits and statistics."""
