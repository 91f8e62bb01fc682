"""The System, and what plugs into it."""
