"""Adapters from what users call tools to the Tool protocol."""
