"""Runs a user's function with a `ctx`, and replays its recorded effects."""
