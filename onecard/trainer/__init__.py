"""Training, validation and checkpoints, for any task."""
