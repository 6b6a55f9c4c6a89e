"""The YAML and JSON files that people write: reading them, checking them and saying what is wrong where."""
