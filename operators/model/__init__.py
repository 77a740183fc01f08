"""The vocabulary: columns, their types and names, and episodes."""
