"""`tellask diff`: where two sessions differ."""
