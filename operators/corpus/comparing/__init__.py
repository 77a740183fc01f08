"""Whether two episodes are the same, and how far apart if not."""
