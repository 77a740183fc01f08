"""Adding, replacing and editing episodes."""
