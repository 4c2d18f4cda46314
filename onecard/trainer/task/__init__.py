"""What a task is to the trainer. Start at `base.py`, which has `onecard.Task`."""
