"""Decides whether a schedule has failed, or differs from another."""
