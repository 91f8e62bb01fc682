"""Runs systems of LLM agents as actors."""
