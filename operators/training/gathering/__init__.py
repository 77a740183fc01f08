"""Reading any rows of any episodes into arrays. Steps, statistics and every kind of sample go through it."""
