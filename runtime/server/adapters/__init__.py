"""What the adapters for other protocols share: A2A, AG-UI and the chat API."""
