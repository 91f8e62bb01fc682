"""The session actor: the one writer of a log, and the folds that derive everything else from it."""
