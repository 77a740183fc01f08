"""One mapping for any layout: its schema, the step grid, and the source that reads files through it."""
