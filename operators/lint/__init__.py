"""Rules that find what ruins training. Workers scan episodes, and a `Census` adds what only shows across them."""
