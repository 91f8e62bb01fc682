"""Topologies in other formats: diagrams, and the JSON Schema of topology files."""
