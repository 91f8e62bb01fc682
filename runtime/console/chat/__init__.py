"""`tellask chat`."""
