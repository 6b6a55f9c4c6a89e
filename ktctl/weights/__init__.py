"""Downloading, reading and storing weights."""
