"""Reads a run's input from a file, and writes a run's output to a file."""
