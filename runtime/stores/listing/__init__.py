"""The `IndexedStore` protocol for each built-in store: pages of sessions, and marks in the order of their values."""
