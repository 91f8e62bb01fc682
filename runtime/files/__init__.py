"""Inputs from files as people save them, and outputs to files."""
