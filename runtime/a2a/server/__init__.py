"""A2A over the session log: a context is a session, and a task is a run."""
