"""`GET /metrics`, for one worker or for several."""
