"""From the batches of a vector environment to tables of episodes, with no Python for each slot or episode."""
