"""Where an export is written, how it takes the place of an earlier one, and what it leaves for the next run."""
