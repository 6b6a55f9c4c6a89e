"""The engine process: a scheduler over a `Runner`, behind an OpenAI-compatible API."""
