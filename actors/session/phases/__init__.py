"""The phases of a session, and what they share."""
