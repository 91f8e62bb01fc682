"""`tellask run`, `eval` and `resume`."""
