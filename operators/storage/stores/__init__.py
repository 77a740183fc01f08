"""One class for each kind of store. The table in `storage/location.py` loads each when an address first needs it."""
