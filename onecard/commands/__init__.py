"""A module for each command. Its `run` returns what `--json` prints."""
