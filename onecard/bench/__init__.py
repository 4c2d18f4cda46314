"""Memory tricks side by side: one interface for every row, and one way to count, check and time it."""
