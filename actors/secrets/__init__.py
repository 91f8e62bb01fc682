"""Masks a system's secrets in text, in messages and events, and in streams. Pure."""
