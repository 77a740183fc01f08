"""Single environments of other interfaces, as those of Gymnasium."""
