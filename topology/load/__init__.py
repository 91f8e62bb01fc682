"""Reads topologies from files and from Python objects, and reports each mistake with its location."""
