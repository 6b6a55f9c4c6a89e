"""What the checkpoint is."""
