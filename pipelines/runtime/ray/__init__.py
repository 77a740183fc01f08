"""Everything of the runtime that only Ray needs."""
