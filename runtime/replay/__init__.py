"""Runs today's code on a recorded session, and finds where it departs from the record. No effect runs."""
