"""The actors, their messages and the protocols that they need. No network and no SQL."""
