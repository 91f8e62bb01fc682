"""The side of a cluster that runs in the process that owns the session."""
