"""Serves topologies over HTTP. Importing this package imports no extra."""
