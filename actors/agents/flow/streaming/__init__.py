"""The map that takes its items from a source and gives its results to a sink, and keeps neither."""
