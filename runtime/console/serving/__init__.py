"""The ways in which `tellask serve` runs uvicorn. They need the extra `server`."""
