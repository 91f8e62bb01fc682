"""An evaluation: a batch over cases, each of which is run and then scored."""
