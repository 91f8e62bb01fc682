"""Agents in other systems, which a topology can run as its own."""
