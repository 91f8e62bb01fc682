"""Runs the production actors under seeded schedules and faults, on the answers of one recorded run."""
