"""Runs the subtrees of placed agents on Ray workers. Importing this package does not import Ray."""
