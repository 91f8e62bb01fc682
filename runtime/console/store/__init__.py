"""The commands that work on a store, with no topology."""
