"""The wizard's four screens."""
