"""Each job's options, for its function, its command and its step in job files. A class's docstring is the command's."""
