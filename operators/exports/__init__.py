"""Writing a selection of episodes in the formats of other tools. `docs/export.md` has the mappings."""
