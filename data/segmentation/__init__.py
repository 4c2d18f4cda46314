"""Semantic segmentation. A label map is int16, [H, W], and holds class indices or `IGNORE`."""
