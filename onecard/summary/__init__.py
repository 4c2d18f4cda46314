"""Finished and running runs side by side, for `onecard compare`. It reads their folders, and runs no network."""
