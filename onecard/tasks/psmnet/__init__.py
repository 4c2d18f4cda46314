"""Stereo matching with PSMNet."""
