"""The Gymnasium wrappers, and the way of their episodes through a spool into a corpus."""
