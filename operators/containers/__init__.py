"""Other people's file containers, read in place. They know nothing of episodes."""
