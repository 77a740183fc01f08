"""Making, seeding and replaying environments."""
