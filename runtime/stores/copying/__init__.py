"""Copies all that one store holds into another."""
