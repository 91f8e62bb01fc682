"""The llm agent: its turns, its requests and its tool calls."""
