"""Searches for races: replays one recorded run on the real actors, under seeded schedules and faults."""
