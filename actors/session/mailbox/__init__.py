"""A session's use of mailboxes: what it takes from its own, and what it puts in others."""
