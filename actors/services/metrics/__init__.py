"""The meter of an app: what it counts, and the requests by which it counts a store."""
