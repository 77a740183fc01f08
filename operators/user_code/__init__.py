"""The user's own code: loading it, naming it, and telling whether it has changed."""
