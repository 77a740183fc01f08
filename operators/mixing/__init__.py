"""Several robots' episodes as one training set, brought to common names and sizes as they are read."""
