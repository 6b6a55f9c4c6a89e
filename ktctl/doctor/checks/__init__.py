"""Checks of this machine, its installs and a profile's files."""
