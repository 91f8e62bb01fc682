"""The folds of a log: the session's `History` with its last run, and the `Projection` that displays share."""
