"""Presets. Each opens with its command and the setup that it reproduces."""
