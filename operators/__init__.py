"""What one process does to data. Nothing here imports Ray."""
