"""Checks that a running server is right, through nothing but its API."""
