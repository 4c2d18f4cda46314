"""Semantic segmentation with Gated-SCNN."""
