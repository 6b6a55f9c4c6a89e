"""Checks machines and installs, and reads logs."""
