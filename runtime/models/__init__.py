"""Models: three wire protocols over HTTP, and a scripted one for tests."""
