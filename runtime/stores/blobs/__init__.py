"""Keeps large and repeated values once for each session, as blobs that events and marks refer to."""
