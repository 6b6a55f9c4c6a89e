"""What the box has."""
