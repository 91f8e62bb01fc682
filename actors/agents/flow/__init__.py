"""Agents that only run other agents."""
