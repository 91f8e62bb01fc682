"""Introspection of users' functions and types: signatures, schemas and decoding."""
