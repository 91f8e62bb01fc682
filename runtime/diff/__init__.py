"""Finds where two sessions differ, for `tellask diff`."""
