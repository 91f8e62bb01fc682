"""The routes of tellask's own HTTP API."""
