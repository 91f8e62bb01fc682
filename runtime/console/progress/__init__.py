"""The progress display of `tellask run`."""
