"""One module per command. Each has `register(app)` and imports its work only when it runs."""
