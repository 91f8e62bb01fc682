"""OpenAI's Chat Completions API, with each topology as a model."""
