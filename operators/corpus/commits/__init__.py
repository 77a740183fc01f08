"""Making the next snapshot, and giving up old ones."""
