"""Adding columns and labels to stored episodes, and dropping columns."""
