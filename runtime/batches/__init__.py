"""Runs a topology's root once for each record of a file, as a streaming map."""
