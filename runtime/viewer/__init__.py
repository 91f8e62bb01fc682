"""The timeline page, as a file and as served."""
