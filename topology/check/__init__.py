"""Checks that span several keys or several agents."""
