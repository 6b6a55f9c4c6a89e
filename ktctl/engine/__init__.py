"""The bundled backend: weight format, runners and HTTP server. Runs as its own process."""
