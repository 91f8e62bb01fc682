"""Checks logs against their invariants: each by itself, and the messages between them."""
