"""Files of any kind as named fields, which is all that a mapping knows of them."""
